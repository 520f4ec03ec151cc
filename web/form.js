// The request form: it shows an example with its edits, and each error beside its control.

import { $, fromTemplate, isTyping, setEnabled } from "./dom.js";
import { Edits } from "./edits.js";
import { Failure, LABELS } from "./failure.js";
import { PRESETS } from "./presets.js";
import { toRequest } from "./request.js";

const PLAIN_FIELDS = ["prompt", "kind", "prediction", "temperature", "seed", "budget"];

export class RequestForm {
  #form;
  #fields;
  #edits = new Edits();

  /** `onEdit` follows each edit, and `onReplace` a change of the whole request. */
  constructor(form, { onEdit, onReplace }) {
    this.#form = form;
    this.#fields = form.elements;
    for (const { name } of PRESETS) {
      const choice = fromTemplate("preset");
      $("span", choice).textContent = $("input", choice).value = name;
      $("#presets").append(choice);
    }
    const replace = () => {
      this.#fill();
      onReplace();
    };
    form.oninput = ({ target }) => {
      if (target.name === "preset") {
        this.#edits.choose(target.value);
        return replace();
      }
      this.#keep(target);
      onEdit();
    };
    $("#revert").onclick = () => {
      if (!this.#edits.canReset && !this.#edits.canUndo) return;
      this.#edits.resetOrUndo();
      replace();
    };
    this.#fill();
  }

  /** The request. Throws a Failure if a control holds something that cannot be sent. */
  read(spareSeed) {
    this.#clearErrors();
    const invalid = $("[name]:invalid", this.#form);
    if (invalid) throw new Failure(invalid.validationMessage, invalid.name);
    return toRequest(this.#edits.values, spareSeed);
  }

  /** Shows a failure beside the control at fault, if there is one. */
  blame({ message, field: name }) {
    if (!name) return;
    const field = this.#fields[name];
    const error = document.getElementById(field.getAttribute("aria-describedby"));
    error.textContent = message;
    field.ariaInvalid = "true";
    if (!isTyping()) field.focus();
    error.scrollIntoView({ block: "nearest" });
  }

  #keep({ name, value, checked }) {
    const { kind, constraints } = this.#edits.values;
    if (name === "constraint") this.#edits.change({ constraints: { ...constraints, [kind]: value } });
    else this.#edits.change({ [name]: name === "finish" ? checked : value });
    if (name === "kind") this.#showConstraint();
    this.#showState();
  }

  #fill() {
    const { example, values } = this.#edits;
    this.#fields.preset.value = example;
    for (const name of PLAIN_FIELDS) this.#fields[name].value = values[name];
    this.#fields.finish.checked = values.finish;
    $("#prediction").open = Boolean(values.prediction);
    this.#showConstraint();
    this.#showState();
  }

  #showConstraint() {
    const { kind, constraints } = this.#edits.values;
    const { constraint, finish } = this.#fields;
    constraint.value = constraints[kind] ?? "";
    constraint.hidden = finish.disabled = kind === "none";
  }

  #showState() {
    const { canReset, canUndo } = this.#edits;
    $("#revert").textContent = canUndo ? "Undo the reset" : "Reset the example";
    setEnabled($("#revert"), canReset || canUndo);
    this.#clearErrors();
  }

  #clearErrors() {
    for (const error of this.#form.querySelectorAll(".error")) error.textContent = "";
    for (const name of Object.keys(LABELS)) this.#fields[name].ariaInvalid = null;
  }
}
