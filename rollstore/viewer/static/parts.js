// What every module builds with. Stored text only ever becomes a text node.

export const $ = (selector) => document.querySelector(selector);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// For an element that holds only text, which changes often. It spares the browser a new node, and a new layout if it can.
export function setText(made, text) {
  if (!made.firstChild) made.append(text);
  else if (made.firstChild.data !== text) made.firstChild.data = text;
}

// A number is written with as many digits as it takes to tell it from its neighbours.
export const written = (value) => String(value ?? "");

export const counted = (count) => count.toLocaleString("en");
