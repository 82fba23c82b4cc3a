// The page's keys, which give way to whatever has the focus.

import { $, element } from "./parts.js";

const NAMES = { " ": "space", ArrowUp: "↑", ArrowDown: "↓", ArrowLeft: "←", ArrowRight: "→", Escape: "esc" };
const VERTICAL = ["ArrowUp", "ArrowDown", "PageUp", "PageDown", "Home", "End", " "];
const HORIZONTAL = ["ArrowLeft", "ArrowRight"];
const TYPED_IN = "input:not([type=range], [type=checkbox], [type=radio]), textarea, select, dialog, [role=menu]";
const bindings = new Set();

// key: a value of `event.key`, or several. The action gets the event. The footer lists those that have a label.
export function bind(key, label, action, signal) {
  if (signal?.aborted) return;
  const binding = { keys: [key].flat(), label, action };
  bindings.add(binding);
  list();
  signal?.addEventListener("abort", () => {
    bindings.delete(binding);
    list();
  });
}

function list() {
  const entry = ({ keys, label }) =>
    element("span", {}, ...keys.map((key) => element("kbd", {}, NAMES[key] ?? key)), ` ${label}`);
  $("#keys").replaceChildren(...[...bindings].filter(({ label }) => label).map(entry));
}

// A box takes the keys that scroll it if it has a tabindex, by which a click gives it the focus.
// One with the attribute data-reading takes them even if it is the page around it that scrolls.
function scrolls(target, key) {
  for (let box = target.closest("[tabindex]"); box; box = box.parentElement?.closest("[tabindex]")) {
    const { overflowX, overflowY } = getComputedStyle(box);
    const isTall = /auto|scroll/.test(overflowY) && box.scrollHeight > box.clientHeight;
    const isWide = /auto|scroll/.test(overflowX) && box.scrollWidth > box.clientWidth;
    if (VERTICAL.includes(key) ? isTall || "reading" in box.dataset : isWide && HORIZONTAL.includes(key)) return true;
  }
  return false;
}

function usesKey(target, key) {
  if (target.closest(TYPED_IN)) return true;
  if (target.matches("button, summary, a, input") && [" ", "Enter"].includes(key)) return true;
  if (target.matches("[type=range], [type=radio]") && [...VERTICAL, ...HORIZONTAL].includes(key)) return true;
  return scrolls(target, key);
}

document.addEventListener("keydown", (event) => {
  if (event.defaultPrevented || event.ctrlKey || event.metaKey || event.altKey) return;
  const binding = [...bindings].findLast(({ keys }) => keys.includes(event.key));
  if (usesKey(event.target, event.key)) return;
  if (event.key === "Escape") event.target.blur();
  if (!binding) return;
  event.preventDefault();
  binding.action(event);
});
