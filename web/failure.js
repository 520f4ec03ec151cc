// What went wrong, in the page's words: the server speaks of the API's fields, and the user sees controls.

export const LABELS = {
  prompt: "Prompt",
  constraint: "Constraint",
  prediction: "Prediction",
  temperature: "Temperature",
  seed: "Seed",
  budget: "Token budget",
  finish: "Reach a valid ending",
};
const FIELD_OF_PARAM = {
  input: "prompt",
  messages: "prompt",
  prompt: "prompt",
  prediction: "prediction",
  temperature: "temperature",
  seed: "seed",
  max_tokens: "budget",
  max_output_tokens: "budget",
  finish_within_budget: "finish",
};

/** The form could not be read, the server refused it, or the connection dropped. `field` is the control at fault. */
export class Failure extends Error {
  constructor(message, field) {
    super(field ? `${LABELS[field]}: ${message}` : message);
    this.field = field;
  }
}

/** From an error event. `guided` is whether the request had a constraint. */
export function refusal({ status, error: { message, param } }, guided) {
  if (status !== 400) return new Failure(message);
  const field = FIELD_OF_PARAM[param];
  if (field) {
    const names = /\b(max_(output_)?tokens|finish_within_budget)\b/g;
    return new Failure(message.replace(names, (name) => `“${LABELS[FIELD_OF_PARAM[name]]}”`), field);
  }
  // The rest may quote the user's own names, so only the server's frame around them is reworded.
  const place = (_, index, path) => ` in tool ${Number(index) + 1}${path ? `, at ${path}` : ""}.`;
  const plain = message
    .replace(/^The request is not valid( JSON)?: /, "")
    .replace(/ - at `\$\.tools\[(\d+)]\.?(.*)`\.$/, place)
    .replace(/ - at `\$(\[\.\.\.])+`\.$/, ".");
  return new Failure(plain, guided ? "constraint" : undefined);
}
