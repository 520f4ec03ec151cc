// The user's work. Each example keeps its own edits, for as long as the tab lives.

import { CONSTRAINTS, PRESETS } from "./presets.js";

const STORAGE_KEY = `asyncspec-edits-1 ${location.pathname}`; // the number is the format's version
const DEFAULTS = { constraints: CONSTRAINTS, prediction: "", temperature: 0, seed: 1, budget: 256, finish: false };

export class Edits {
  // By the example's name, `edited` has the form's values and `discarded` those that Reset took away.
  #state = { example: PRESETS[0].name, edited: {}, discarded: {} };

  constructor() {
    try {
      Object.assign(this.#state, JSON.parse(sessionStorage.getItem(STORAGE_KEY)));
    } catch {
      // A browser that blocks cookies blocks this too.
    }
  }

  get example() {
    return this.#preset.name;
  }

  get values() {
    return { ...DEFAULTS, ...this.#preset, ...this.#state.edited[this.example] };
  }

  get canReset() {
    return this.example in this.#state.edited;
  }

  get canUndo() {
    return !this.canReset && this.example in this.#state.discarded;
  }

  choose(example) {
    this.#state.example = example;
    this.#save();
  }

  change(values) {
    this.#state.edited[this.example] = { ...this.#state.edited[this.example], ...values };
    this.#save();
  }

  resetOrUndo() {
    const { edited, discarded } = this.#state;
    const [from, to] = this.canReset ? [edited, discarded] : [discarded, edited];
    to[this.example] = from[this.example];
    delete from[this.example];
    this.#save();
  }

  get #preset() {
    return PRESETS.find(({ name }) => name === this.#state.example) ?? PRESETS[0];
  }

  #save() {
    try {
      sessionStorage.setItem(STORAGE_KEY, JSON.stringify(this.#state));
      window.onbeforeunload = null;
    } catch {
      window.onbeforeunload = (event) => event.preventDefault(); // the browser asks before the work is lost
    }
  }
}
