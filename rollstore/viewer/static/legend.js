// A plot's legend: each line's name and exact value. A click hides or shows a line, and a double click shows it alone.

import { colourOf } from "./chart.js";
import { element, setText } from "./parts.js";
import * as state from "./state.js";

const LETTERS = { float64: 23, int64: 20, uint64: 20, float32: 14, int32: 11, uint32: 10 };

// A key of the URL that holds something for each plot, as JSON.
export function setting(key, plot) {
  const all = () => {
    try {
      return new Map(Object.entries(JSON.parse(state.get(key))));
    } catch {
      return new Map();
    }
  };
  function set(value) {
    const entries = [...all().set(plot, value)].filter(([, each]) => each);
    state.set({ [key]: entries.length ? JSON.stringify(Object.fromEntries(entries)) : null });
  }
  return { get: () => all().get(plot), set };
}

export class Legend {
  element = element("div", { className: "legend" });
  pointed = null; // the row under the pointer
  #cells = [];

  // `changed` is called when other lines are to be seen.
  constructor(player, name, fields, changed) {
    Object.assign(this, { player, fields, changed, hiding: setting("hidden", name) });
  }

  // The keys of the hidden rows.
  get hidden() {
    return new Set(
      String(this.hiding.get() ?? "")
        .split("-")
        .filter(Boolean)
        .map(Number),
    );
  }

  #hide(keys) {
    this.hiding.set([...keys].sort((a, b) => a - b).join("-"));
  }

  showOnly(shown) {
    const hidden = this.hidden;
    for (const row of this.rows) hidden[shown.includes(row) ? "delete" : "add"](row.key);
    this.#hide(hidden);
  }

  // rows: each {key, label, lines}, with the number of its line in each field, or -1.
  build(rows) {
    Object.assign(this, { rows, pointed: null });
    this.#cells = [];
    this.element.replaceChildren(...rows.map((row, at) => this.#row(Object.assign(row, { colour: colourOf(at) }))));
    const letters = this.fields.map(({ dtype }) => LETTERS[dtype] ?? 9);
    const name = Math.min(Math.max(...rows.map(({ label }) => label.length)), 26);
    this.element.style.setProperty("--name", `${name + 1}ch`);
    this.element.style.setProperty("--values", letters.map((count) => `${count}ch`).join(" "));
    this.element.style.setProperty("--width", `${letters.reduce((sum, count) => sum + count + 1, name + 5)}ch`);
    this.follow();
  }

  #row(row) {
    const cells = row.lines.map((line, field) => ({ field, line, made: element("span", { className: "value" }) }));
    this.#cells.push(...cells.filter(({ line }) => line >= 0));
    const name = element("span", { className: "name", title: row.label }, row.label);
    row.button = element("button", { className: "quiet" }, name, ...cells.map(({ made }) => made));
    row.button.style.setProperty("--colour", row.colour);
    const point = (pointed) => {
      this.pointed = pointed;
      this.changed();
    };
    const onclick = (event) => {
      const hidden = this.hidden;
      if (event.detail) row.button.blur();
      if (event.detail === 2) this.showOnly([row]);
      else this.#hide(hidden.delete(row.key) ? hidden : hidden.add(row.key));
    };
    return Object.assign(row.button, { onclick, onpointerenter: () => point(row), onpointerleave: () => point(null) });
  }

  follow() {
    const hidden = this.hidden;
    for (const row of this.rows) row.button.ariaPressed = !hidden.has(row.key);
  }

  showValues() {
    const values = this.fields.map((field) => this.player.values[field.clock].of(field));
    for (const { field, line, made } of this.#cells) {
      setText(made, typeof values[field] === "string" ? values[field] : values[field][line]);
    }
  }
}
