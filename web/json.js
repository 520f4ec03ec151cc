// JSON as it was typed. JSON.parse rounds long numbers and moves keys such as "2024" to the front.

const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|[[\]{}]|[^\s"[\]{},:]+/g;
const MAX_DEPTH = 256; // twice the server's default, and far from the end of the stack

class Digits {
  constructor(text) {
    this.text = text;
  }
}

/** Objects become Maps, and numbers keep their spelling. Throws a SyntaxError. */
export function parse(text) {
  JSON.parse(text); // for its errors, so that the tokens can be trusted
  const tokens = text.match(TOKEN).reverse();

  function value(depth) {
    if (depth > MAX_DEPTH) throw new SyntaxError(`it is nested more than ${MAX_DEPTH} levels deep`);
    const token = tokens.pop();
    if (token !== "[" && token !== "{") return /^[-\d]/.test(token) ? new Digits(token) : JSON.parse(token);
    const items = [];
    while (!["]", "}"].includes(tokens.at(-1))) {
      items.push(token === "[" ? value(depth + 1) : [JSON.parse(tokens.pop()), value(depth + 1)]);
    }
    tokens.pop();
    return token === "[" ? items : new Map(items);
  }
  return value(0);
}

/** Writes plain values and those of `parse`. `words` respells true, false and null. */
export function write(value, indent = "", words = {}) {
  if (value instanceof Digits) return value.text;
  if (typeof value === "string") return JSON.stringify(value);
  if (value === null || typeof value !== "object") return words[value] ?? JSON.stringify(value);

  const inner = (item) => write(item, indent, words);
  const member = ([key, item]) => `${inner(key)}:${indent && " "}${inner(item)}`;
  const [open, items, close] = Array.isArray(value)
    ? ["[", value.map(inner), "]"]
    : ["{", [...(value instanceof Map ? value : Object.entries(value))].map(member), "}"];
  if (!indent || !items.length) return open + items.join(",") + close;
  return `${open}${`\n${items.join(",\n")}`.replaceAll("\n", `\n${indent}`)}\n${close}`;
}
