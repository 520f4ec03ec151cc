// The results' side of the page: a verdict, over the lanes of one attempt.

import { $ } from "./dom.js";
import { Lane } from "./lane.js";

const SILENT = {
  headline: "The server is not answering",
  detail: "The reply goes on if it comes back. Stop gives it up.",
};

export class Results {
  #lanes = [];
  #verdict;
  #silent = false;

  clear() {
    this.showRace();
    this.say({
      headline: "Press Race",
      detail: "One request runs twice, with speculation off and then on. The text should be the same.",
    });
  }

  /** `warnings` join those of the lanes. */
  say(verdict) {
    this.#verdict = verdict;
    const stalled = this.#silent && this.#lanes.some((lane) => lane.running);
    const { headline, detail, warnings = [] } = stalled ? SILENT : verdict;
    $("#verdict h2").replaceChildren(...[headline].flat());
    $("#verdict p").textContent = detail;
    const lines = new Set([...warnings, ...this.#lanes.flatMap((lane) => lane.warnings)]);
    const item = (textContent) => Object.assign(document.createElement("li"), { textContent });
    $("#warnings").replaceChildren(...[...lines].map(item));
  }

  /** `own` is whether the lanes belong to the attempt that failed. They stay only then, and only if they have text. */
  fail({ message }, own) {
    if (!own || !this.#lanes.some((lane) => lane.tokens)) this.showLanes();
    this.say({ headline: "That did not work", detail: message });
  }

  showLanes(...titles) {
    this.#lanes = titles.map((title) => new Lane(title));
    $("#lanes").replaceChildren(...this.#lanes.map((lane) => lane.element));
    $("#results").classList.toggle("crowd", titles.length > 2);
    $("#stale").hidden = true;
    return this.#lanes;
  }

  showRace() {
    const [off, on] = this.showLanes("Speculation off", "Speculation on");
    off.explain("Each step of the model writes one token.");
    on.explain("Each step also checks a run of guesses, and keeps those that the model would have written.");
    return [off, on];
  }

  showClocks() {
    const longest = Math.max(...this.#lanes.map((lane) => lane.totalMs));
    for (const lane of this.#lanes) lane.showClock(longest);
  }

  showSilence(silent) {
    this.#silent = silent;
    for (const lane of this.#lanes) lane.showWaiting(silent);
    this.say(this.#verdict);
  }

  markStale() {
    $("#stale").hidden = !this.#lanes.some((lane) => lane.running || lane.tokens);
  }

  /** Scrolls only if the lanes, or a crowd's charts, would be out of sight. */
  reveal() {
    const last = $(".crowd #server") ?? $("#lanes");
    const floor = innerHeight - (parseFloat(getComputedStyle(document.documentElement).scrollPaddingBottom) || 0);
    const hidden = $("#results").getBoundingClientRect().top < 0 || last.getBoundingClientRect().bottom > floor;
    if (hidden) $("#results").scrollIntoView();
  }
}
