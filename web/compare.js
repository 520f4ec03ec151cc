// The verdict on a race. It gives a ratio only where one run of each side can support it.

import { span } from "./dom.js";
import { seconds } from "./figures.js";

const LEAST_MS = 100; // below this, the network and the browser decide the times
const NOISE = 1.1; // two runs of the same work differ by this factor

export function compare(off, on) {
  const speedup = on.rate / off.rate;
  const steps = `${on.steps} ${on.steps === 1 ? "step" : "steps"} with speculation, and ${off.steps} without`;

  if (!Number.isFinite(speedup) || off.writingMs < LEAST_MS) {
    return { headline: ["Too short to compare"], detail: `It took ${steps}. Ask for a longer reply.` };
  }
  if (off.steps < NOISE * on.steps) {
    return { headline: ["Little to guess here"], detail: `It took ${steps}.` };
  }
  // A step that checks guesses is no cheaper than one that does not, so a greater gain has another cause.
  if (off.paused || on.paused || speedup > (NOISE * on.writingStride) / off.writingStride) {
    const detail = `It took ${steps}, but something else held up a run. Race again.`;
    return { headline: ["Too uneven to compare"], detail };
  }
  const times = `${seconds(on.totalMs)} against ${seconds(off.totalMs)}`;
  const detail = `In tokens a second. In all, with the prompt's time: ${times}.`;
  if (speedup < NOISE && speedup > 1 / NOISE) return { headline: ["About as fast with speculation"], detail };
  return { headline: [span("ratio", `${speedup.toFixed(1)}×`), " as fast with speculation"], detail };
}

export function sameness(lanes) {
  const same = lanes.every((lane) => lane.text === lanes[0].text);
  return same ? span("badge good", "✓ Identical text") : span("badge bad", "✕ The texts differ");
}
