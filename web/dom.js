export const $ = (selector, root = document) => root.querySelector(selector);

export const fromTemplate = (id) => document.getElementById(id).content.firstElementChild.cloneNode(true);

/** Strings become text nodes, never markup. */
export function span(className, ...children) {
  const element = Object.assign(document.createElement("span"), { className });
  element.append(...children);
  return element;
}
