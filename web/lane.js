// One reply on the page: its tokens as they are committed, and its figures.

import { $, fromTemplate, span } from "./dom.js";
import { fixed, seconds } from "./figures.js";

const LEAST_TOKENS = 16; // for a rate
const PAUSE = { ms: 250, steps: 10 }; // a step that takes this long, and as long as this many usual ones

export class Lane {
  element = fromTemplate("lane");
  text = "";
  tokens = 0;
  steps = 0;
  totalMs = 0;
  running = false;
  warnings = [];
  #rejected = 0;
  #started;
  #first; // the first delta, whose time is mostly the prompt's. What follows it is the writing
  #stepMs = []; // of the writing

  constructor(title) {
    $("h2", this.element).textContent = this.element.ariaLabel = title;
    this.#showFigures();
  }

  get writingMs() {
    return this.totalMs - this.#first?.ms;
  }

  get writingStride() {
    return (this.tokens - this.#first?.tokens) / (this.steps - this.#first?.steps);
  }

  /** Tokens a second while writing. Not finite until there are enough to tell. */
  get rate() {
    const tokens = this.tokens - this.#first?.tokens;
    return tokens >= LEAST_TOKENS ? (1000 * tokens) / this.writingMs : NaN;
  }

  get paused() {
    const times = this.#stepMs.toSorted((a, b) => a - b);
    return times.at(-1) > Math.max(PAUSE.ms, PAUSE.steps * times[(times.length - 1) >> 1]);
  }

  /** Fills the space until the lane starts. */
  explain(text) {
    $(".reply", this.element).dataset.explanation = text;
  }

  start() {
    this.running = true;
    this.explain("");
    this.showWaiting(false);
  }

  showWaiting(silent) {
    if (this.running) this.#showValidity(...(silent ? ["bad", "No answer"] : ["", "Running…"]));
  }

  receive({ type, trace }) {
    // The clock starts once the constraint is compiled, which only the first run of a race would pay for.
    if (type === "response.created") this.#started = performance.now();
    if (trace?.steps.length) this.#add(trace);
  }

  /** Takes an outcome. */
  finish({ tone, label, warnings = [] }) {
    Object.assign(this, { running: false, warnings });
    this.#showValidity(tone, label);
  }

  /** Draws the time taken as a bar, on a scale that both sides of a race share. */
  showClock(scaleMs) {
    const reading = this.#first?.ms ?? 0;
    $(".reading", this.element).style.width = `${(100 * reading) / scaleMs}%`;
    $(".writing", this.element).style.width = `${(100 * (this.totalMs - reading)) / scaleMs}%`;
  }

  #add({ tokens, steps, rejected }) {
    const ms = performance.now() - this.#started;
    if (this.#first) this.#stepMs.push((ms - this.totalMs) / steps.length);
    this.#first ??= { ms, tokens: tokens.length, steps: steps.length };
    this.totalMs = ms;
    this.tokens += tokens.length;
    this.steps += steps.length;
    this.#rejected += rejected;
    this.text += tokens.map((token) => token.text).join("");

    const reply = $(".reply", this.element);
    const marks = tokens.map(({ source, text }) => Object.assign(span(source, text), { title: source }));
    for (const count of steps) reply.append(span("step", ...marks.splice(0, count)));
    this.#showFigures();
  }

  #showFigures() {
    const figures = {
      rate: fixed(this.rate, 0),
      stride: fixed(this.tokens / this.steps, 1),
      first: seconds(this.#first?.ms),
      total: seconds(this.tokens ? this.totalMs : NaN),
      note: this.tokens ? `Tokens: ${this.tokens} · Steps: ${this.steps} · Guesses rejected: ${this.#rejected}` : "",
    };
    for (const [name, text] of Object.entries(figures)) $(`.${name}`, this.element).textContent = text;
  }

  #showValidity(tone, text) {
    Object.assign($(".validity", this.element), { className: `validity ${tone}`, textContent: text, title: text });
  }
}
