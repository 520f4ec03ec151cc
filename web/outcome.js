// What a finished response may be called, and what its reader should be warned of.

import { LABELS } from "./failure.js";

const CAUSES = {
  budget: `Cut short or forced, to end within the ${LABELS.budget}`,
  repeat: "Changed, so as not to repeat an item",
  narrowing: "Written under a narrowed keyword",
  digits: "Stopped at the limit on digits",
};

/** `headline` is for the page, and `label` for the reply's own card. */
export function outcome({ status, guide, notes: leftOut = [], stop_reason, usage }, budget) {
  if (status === "cancelled") return { headline: "Stopped", label: "Stopped", tone: "", warnings: [] };

  const notes = [...leftOut, ...(guide?.notes ?? [])];
  const steered = steerings(guide?.steered ?? [], stop_reason === "budget");
  const warnings = [...steered, ...notes];
  if (status === "incomplete") {
    const limit = usage.output_tokens < budget ? "the server's limit on length" : `the ${LABELS.budget}`;
    const cut = `The reply was cut short by ${limit}, after ${usage.output_tokens} tokens.`;
    return { headline: "Cut short", label: "✕ Cut short", tone: "bad", warnings: [cut, ...warnings] };
  }
  // The server fails a guided reply that breaks its constraint. But a note may say that it left a keyword unchecked.
  if (notes.length) return { headline: "Done, with warnings", label: "⚠ See the warnings", tone: "warn", warnings };
  if (steered.length) {
    return { headline: "Done, with forced values", label: "⚠ Valid, but forced", tone: "warn", warnings };
  }
  return { headline: "Done", label: guide ? "✓ Valid" : "Complete", tone: guide ? "good" : "", warnings };
}

/** One line for each cause, with its places. */
function steerings(steered, endedByBudget) {
  const places = new Map(endedByBudget ? [["budget", []]] : []);
  for (const { cause, pointer } of steered) {
    if (!places.has(cause)) places.set(cause, []);
    if (typeof pointer === "string") places.get(cause).push(pointer || "the outermost value");
  }
  return [...places].map(([cause, names]) => `${CAUSES[cause] ?? cause}: ${names.join(", ") || "the reply"}.`);
}
