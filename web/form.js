// The request form: examples in, a Responses request out, and each error beside its field.

import { Failure } from "./connection.js";
import { $, fromTemplate } from "./dom.js";
import { CONSTRAINTS, PRESETS } from "./presets.js";

const FIELD_OF_PARAM = { input: "prompt", prompt: "prompt", max_tokens: "budget", max_output_tokens: "budget" };
const REQUEST_FIELDS = {
  none: () => ({}),
  json: (text) => ({ structured_outputs: { json: parseJson(text) } }),
  regex: (text) => ({ structured_outputs: { regex: text.replace(/\n+$/, "") } }),
  choice: (text) => ({ structured_outputs: { choice: lines(text) } }),
  grammar: (text) => ({ structured_outputs: { grammar: text } }),
  tools: (text) => ({ tools: [parseJson(text)].flat(), tool_choice: "required", parallel_tool_calls: false }),
};

export class RequestForm {
  #form;
  #fields;
  #texts = {}; // the constraint of each kind, so that switching kinds loses no edit

  constructor(form) {
    this.#form = form;
    this.#fields = form.elements;
    for (const preset of PRESETS) {
      const choice = fromTemplate("preset");
      $("span", choice).textContent = preset.name;
      $("input", choice).onchange = () => this.#fill(preset);
      $("#presets").append(choice);
    }
    this.#fields.kind.onchange = () => this.#showConstraint();
    this.#fields.constraint.oninput = ({ target }) => (this.#texts[this.#fields.kind.value] = target.value);
    form.oninput = () => this.clearErrors();
    $("#presets input").click();
  }

  /** Throws a Failure if the constraint cannot be read. */
  read() {
    const { prompt, kind, constraint, prediction, temperature, seed, budget, finish } = this.#fields;
    if (!constraint.disabled && !constraint.value.trim())
      throw new Failure({ message: "The constraint is empty." }, 400);
    return {
      input: prompt.value,
      temperature: temperature.valueAsNumber,
      max_output_tokens: budget.valueAsNumber,
      ...(seed.value && { seed: seed.valueAsNumber }),
      ...REQUEST_FIELDS[kind.value](constraint.value),
      ...(finish.checked && !finish.disabled && { finish_within_budget: true }),
      ...(prediction.value && { prediction: { type: "content", content: prediction.value } }),
    };
  }

  /** Shows a refusal beside the field at fault, if there is one. */
  blame({ message, param, status }) {
    const field = this.#fields[FIELD_OF_PARAM[param] ?? "constraint"];
    if (status !== 400 || field.disabled) return;
    $(`#${field.name}-error`).textContent = message;
    field.ariaInvalid = "true";
    field.focus();
  }

  clearErrors() {
    for (const error of this.#form.querySelectorAll(".error")) error.textContent = "";
    for (const field of this.#fields) field.ariaInvalid = null;
  }

  #fill({ prompt, kind, prediction = "", temperature = 0, seed = 1, budget = 256 }) {
    for (const [name, value] of Object.entries({ prompt, kind, prediction, temperature, seed, budget })) {
      this.#fields[name].value = value;
    }
    this.#texts = { ...CONSTRAINTS };
    $("#prediction").open = Boolean(prediction);
    this.#showConstraint();
  }

  #showConstraint() {
    const { kind, constraint, finish } = this.#fields;
    constraint.value = this.#texts[kind.value] ?? "";
    constraint.hidden = constraint.disabled = finish.disabled = kind.value === "none";
  }
}

function parseJson(text) {
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new Failure({ message: `This is not JSON: ${error.message}` }, 400);
  }
}

const lines = (text) =>
  text
    .split("\n")
    .map((line) => line.trim())
    .filter(Boolean);
