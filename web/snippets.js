// A request as code. The key is read from the environment, so it never reaches the clipboard.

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

const baseUrl = () => new URL("v1", location.href).href;

export function curl(body, needsKey) {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl ${quote(`${baseUrl()}/responses`)}`,
    "-H 'Content-Type: application/json'",
    ...(needsKey ? [`-H "Authorization: Bearer $${KEY_VARIABLE}"`] : []),
    `-d ${quote(JSON.stringify(body, null, 2))}`,
  ].join(" \\\n  ");
}

export function python(body, needsKey) {
  const entries = Object.entries(body);
  const extensions = Object.fromEntries(entries.filter(([name]) => !OPENAI_FIELDS.includes(name)));
  const fields = [...entries.filter(([name]) => !(name in extensions)), ["extra_body", extensions]];
  return [
    ...(needsKey ? ["import os", ""] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url="${baseUrl()}", api_key=${needsKey ? `os.environ["${KEY_VARIABLE}"]` : '"unused"'})`,
    "response = client.responses.create(",
    ...fields.map(([name, value]) => `    ${name}=${literal(value).replaceAll("\n", "\n    ")},`),
    ")",
    `print(response.${body.tools ? "output" : "output_text"})`,
  ].join("\n");
}

/** Turns true, false and null into Python's. Strings are matched too, so that their contents are left alone. */
function literal(value) {
  const words = { true: "True", false: "False", null: "None" };
  return JSON.stringify(value, null, 4).replace(/"(?:[^"\\]|\\.)*"|true|false|null/g, (match) => words[match] ?? match);
}
