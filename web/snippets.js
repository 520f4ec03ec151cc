// A request as code. The key is read from the environment, so it never reaches the clipboard.

import { write } from "./json.js";

const KEY_VARIABLE = "ASYNCSPEC_API_KEY";
const OPENAI_FIELDS = [
  "model",
  "input",
  "temperature",
  "max_output_tokens",
  "tools",
  "tool_choice",
  "parallel_tool_calls",
];
const PRINT_CALLS = `for item in response.output:
    if item.type == "function_call":
        print(item.name, item.arguments)
    elif item.type == "custom_tool_call":
        print(item.name, item.input)`;

const baseUrl = () => new URL("v1", location.href).href;

export function curl(body, needsKey) {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl ${quote(`${baseUrl()}/responses`)}`,
    "-H 'Content-Type: application/json'",
    ...(needsKey ? [`-H "Authorization: Bearer $${KEY_VARIABLE}"`] : []),
    `-d ${quote(write(body, "  "))}`,
  ].join(" \\\n  ");
}

export function python(body, needsKey) {
  const entries = Object.entries(body);
  const extensions = Object.fromEntries(entries.filter(([name]) => !OPENAI_FIELDS.includes(name)));
  const fields = [...entries.filter(([name]) => !(name in extensions)), ["extra_body", extensions]];
  const key = needsKey ? `os.environ["${KEY_VARIABLE}"]` : '"unused"';
  return [
    ...(needsKey ? ["import os", ""] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${literal(baseUrl())}, api_key=${key})`,
    "response = client.responses.create(",
    ...fields.map(([name, value]) => `    ${name}=${literal(value).replaceAll("\n", "\n    ")},`),
    ")",
    body.tools ? PRINT_CALLS : "print(response.output_text)",
  ].join("\n");
}

const literal = (value) => write(value, "    ", { true: "True", false: "False", null: "None" });
