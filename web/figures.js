// Numbers as the page writes them. One that is not known is a dash.

export const fixed = (value, digits, unit = "") => (Number.isFinite(value) ? value.toFixed(digits) + unit : "–");

export const seconds = (ms) => fixed(ms / 1000, ms < 10000 ? 2 : 1, "\u00a0s");
