export const $ = (selector, root = document) => root.querySelector(selector);

/** Creates an element. Strings in `children` become text nodes: the playground never parses text as HTML. */
export function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Sets the text only if it has changed, because a screen reader announces every write to a status region. */
export function setText(selector, text) {
  if ($(selector).textContent !== text) $(selector).textContent = text;
}

export const cloneTemplate = (template) => $(template).content.firstElementChild.cloneNode(true);

/** Dispatches an input event for an edit that the browser does not report, such as removing a question. */
export const reportEdit = () => $("#request").dispatchEvent(new Event("input", { bubbles: true }));

/** Dispatches a "removal" event and an input event. The Undo button calls `undo` to restore what was removed. */
export function reportRemoval(undo) {
  document.dispatchEvent(new CustomEvent("removal", { detail: undo }));
  reportEdit();
}
