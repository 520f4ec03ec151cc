// One reply on the page: its tokens as they are committed, and its figures.

import { $, fromTemplate, span } from "./dom.js";

export class Lane {
  element = fromTemplate("lane");
  text = "";
  #tokens = 0;
  #steps = 0;
  #rejected = 0;
  #firstTokens = 0; // in the first delta
  #started;
  #firstMs; // these two count from the start
  #lastMs = 0;

  constructor(title) {
    $("h2", this.element).textContent = this.element.ariaLabel = title;
    this.#showFigures();
  }

  get totalMs() {
    return this.#lastMs;
  }

  /** Tokens a second after the first delta, whose time is mostly the prompt's. Not finite until there is a second. */
  get rate() {
    return (1000 * (this.#tokens - this.#firstTokens)) / (this.#lastMs - this.#firstMs);
  }

  /** Fills the space until the first token. */
  explain(text) {
    $(".reply", this.element).dataset.explanation = text;
  }

  start() {
    this.#started = performance.now();
    this.#showValidity("", "Running…");
  }

  add({ tokens, steps, rejected }) {
    if (!tokens.length) return;
    this.#lastMs = performance.now() - this.#started;
    this.#firstMs ??= this.#lastMs;
    this.#firstTokens ||= tokens.length;
    this.#tokens += tokens.length;
    this.#steps += steps.length;
    this.#rejected += rejected;
    this.text += tokens.map((token) => token.text).join("");

    const reply = $(".reply", this.element);
    const marks = tokens.map(({ source, text }) => Object.assign(span(source, text), { title: source }));
    for (const count of steps) reply.append(span("step", ...marks.splice(0, count)));
    this.#showFigures();
  }

  finish(response, guided) {
    // The server checks each guided reply against its constraint, and fails one that breaks it.
    if (response.status === "completed") this.#showValidity(...(guided ? ["good", "✓ Valid"] : ["", "Complete"]));
    else if (response.status === "incomplete") this.#showValidity("bad", "✕ Cut short by the budget");
    else if (response.status === "cancelled") this.#showValidity("", "Stopped");
    else this.fail();
  }

  fail() {
    this.#showValidity("bad", "✕ Failed");
  }

  /** Draws the time taken as a bar, on a scale that both sides of a race share. */
  showClock(scaleMs) {
    const reading = this.#firstMs ?? 0;
    $(".reading", this.element).style.width = `${(100 * reading) / scaleMs}%`;
    $(".writing", this.element).style.width = `${(100 * (this.#lastMs - reading)) / scaleMs}%`;
  }

  #showFigures() {
    const figures = {
      rate: fixed(this.rate, 0),
      stride: fixed(this.#tokens / this.#steps, 1),
      first: fixed(this.#firstMs / 1000, 2, " s"),
      total: fixed(this.#tokens ? this.#lastMs / 1000 : NaN, 2, " s"),
      note: this.#tokens ? `Tokens: ${this.#tokens} · Steps: ${this.#steps} · Guesses rejected: ${this.#rejected}` : "",
    };
    for (const [name, text] of Object.entries(figures)) $(`.${name}`, this.element).textContent = text;
  }

  #showValidity(tone, text) {
    Object.assign($(".validity", this.element), { className: `validity ${tone}`, textContent: text });
  }
}

const fixed = (value, digits, unit = "") => (Number.isFinite(value) ? value.toFixed(digits) + unit : "–");
