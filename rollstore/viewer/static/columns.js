// The menu that chooses the table's columns.

import { element } from "./parts.js";
import * as state from "./state.js";

const escaped = (name) => name.replace(/[%,]/g, encodeURIComponent);

export function columnMenu() {
  const summary = element("summary", {}, "Columns");
  const items = element("div", { role: "group", ariaLabel: "Columns" });
  const root = element("details", { id: "columns" }, summary, items);
  const reset = element("button", { onclick: () => state.set({ columns: null }, { push: true }) }, "Reset");
  let chosen = [];
  let listed = "";

  function choose({ target: { name, checked } }) {
    chosen = [...chosen.filter((other) => other !== name), ...(checked ? [name] : [])];
    state.set({ columns: chosen.map(escaped).join() }, { push: true });
  }

  function draw({ columns, offered }) {
    chosen = columns;
    if (JSON.stringify(offered) !== listed) {
      const box = (name) => element("input", { type: "checkbox", name, disabled: name === "id", onchange: choose });
      items.replaceChildren(...offered.map((name) => element("label", {}, box(name), name)), reset);
      listed = JSON.stringify(offered);
    }
    for (const box of items.querySelectorAll("input")) box.checked = chosen.includes(box.name);
  }

  root.onkeydown = (event) => {
    const by = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!root.open || !(by || event.key === "Escape")) return;
    event.preventDefault();
    const stops = [summary, ...items.querySelectorAll(":enabled")];
    (by ? stops.at((stops.indexOf(document.activeElement) + by) % stops.length) : summary).focus();
    root.open = Boolean(by);
  };
  addEventListener("pointerdown", ({ target }) => {
    if (!root.contains(target)) root.open = false;
  });
  return { root, draw };
}
