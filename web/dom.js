export const $ = (selector, root = document) => root.querySelector(selector);

export const fromTemplate = (id) => document.getElementById(id).content.firstElementChild.cloneNode(true);

/** Strings become text nodes, never markup. */
export function span(className, ...children) {
  const element = Object.assign(document.createElement("span"), { className });
  element.append(...children);
  return element;
}

/** A button that is really disabled loses the focus, and with it the keyboard's place. Its handler must check. */
export const setEnabled = (button, enabled) => (button.ariaDisabled = String(!enabled));

/** While this holds, moving the focus would send the user's next keys elsewhere. */
export const isTyping = () => document.activeElement.matches(":read-write");
