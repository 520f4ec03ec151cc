// The form's values as a Responses request.

import { Failure } from "./failure.js";
import { parse } from "./json.js";

const CONSTRAINT_FIELDS = {
  json: (text) => ({ structured_outputs: { json: schema(text) } }),
  regex: (text) => ({ structured_outputs: { regex: text.replace(/\n+$/, "") } }),
  choice: (text) => ({ structured_outputs: { choice: lines(text) } }),
  grammar: (text) => ({ structured_outputs: { grammar: text } }),
  tools: (text) => ({ tools: tools(text), tool_choice: "required", parallel_tool_calls: false }),
};

/** `spareSeed` stands in for an empty seed. Throws a Failure if the constraint cannot be read. */
export function toRequest({ prompt, kind, constraints, prediction, temperature, seed, budget, finish }, spareSeed) {
  const guided = kind !== "none";
  if (guided && !constraints[kind].trim()) throw new Failure("It is empty. Write one, or choose None.", "constraint");
  return {
    input: prompt,
    temperature: Number(temperature),
    max_output_tokens: Number(budget),
    seed: seed === "" ? spareSeed : Number(seed),
    ...(guided && CONSTRAINT_FIELDS[kind](constraints[kind])),
    ...(guided && finish && { finish_within_budget: true }),
    ...(prediction && { prediction: { type: "content", content: prediction } }),
  };
}

function schema(text) {
  const value = json(text);
  if (value instanceof Map || typeof value === "boolean") return value;
  throw new Failure('A JSON schema is an object, such as {"type": "string"}.', "constraint");
}

/** One tool or a list. Chat completions nest a tool's fields under "function", and Responses do not. */
function tools(text) {
  const given = [json(text)].flat();
  if (!given.length || !given.every((tool) => tool instanceof Map)) {
    throw new Failure('Give a tool such as {"type": "function", "name": "wave"}, or a list of them.', "constraint");
  }
  return given.map((tool) => {
    const nested = tool.get("function");
    return nested instanceof Map ? new Map([...tool, ...nested].filter(([key]) => key !== "function")) : tool;
  });
}

function json(text) {
  try {
    return parse(text);
  } catch (error) {
    throw new Failure(`This is not JSON: ${error.message}`, "constraint");
  }
}

const lines = (text) =>
  text
    .split("\n")
    .map((line) => line.trim())
    .filter(Boolean);
