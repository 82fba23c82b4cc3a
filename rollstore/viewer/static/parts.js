// What every module builds with. Stored text only ever becomes a text node.

export const $ = (selector) => document.querySelector(selector);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// A number is written with as many digits as it takes to tell it from its neighbours.
export const written = (value) => String(value ?? "");

export const counted = (count) => count.toLocaleString("en");
