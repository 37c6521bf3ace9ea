// DOM helpers. Users' text is only ever assigned as text, never as HTML.
export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Skips equal text, which a screen reader would announce again.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export function setOptionalText(element, text) {
  setText(element, text);
  element.hidden = !text;
}

// Updates children by key, so that each keeps its focus and its unsent text.
export function renderList(parent, items, getKey, createChild, updateChild) {
  const keys = new Set(items.map((item) => String(getKey(item))));
  const childrenByKey = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  for (const [key, child] of childrenByKey) if (!keys.has(key)) child.remove();
  let nextChild = parent.firstElementChild;
  for (const item of items) {
    const key = String(getKey(item));
    const child = childrenByKey.get(key) ?? createChild(item);
    child.dataset.key = key;
    if (child === nextChild) nextChild = child.nextElementSibling;
    else parent.insertBefore(child, nextChild);
    updateChild(child, item);
  }
}

// After a deletion, a double click's second click would reach the neighbour that has moved up.
export function addSingleClickListener(button, listener) {
  button.addEventListener("click", (event) => event.detail <= 1 && listener());
}
