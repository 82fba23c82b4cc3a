// What every module builds with. Stored text only ever becomes a text node.

export const $ = (selector) => document.querySelector(selector);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// A text that stays the same is left alone, so that the browser need not lay it out again.
export function setText(made, text) {
  if (made.textContent !== text) made.textContent = text;
}

// A number is written with as many digits as it takes to tell it from its neighbours.
export const written = (value) => String(value ?? "");

export const counted = (count) => count.toLocaleString("en");
