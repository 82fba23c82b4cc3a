// The filter box. The server tells SQL from words.

import { bind } from "./keys.js";
import { $ } from "./parts.js";
import * as state from "./state.js";

const box = $("#where");

function restore() {
  box.value = state.get("where") ?? "";
}

// What is wrong with the filter, or else what to know about the result, lies under the box.
export function explain(problem, notes = []) {
  const text = problem || notes.join("\n");
  Object.assign($("#explanation"), { textContent: text, hidden: !text, className: problem ? "problem" : "" });
  box.ariaInvalid = Boolean(problem);
  if (problem && box.dataset.entered && document.activeElement === document.body) box.focus();
  delete box.dataset.entered;
}

function enter() {
  const typed = box.value.trim();
  const number = /^#?0*(\d+)$/.exec(typed);
  box.blur();
  if (number) {
    restore();
    state.set({ episode: number[1], page: null }, { push: true });
  } else if (typed === (state.get("where") ?? "")) {
    dispatchEvent(new Event("changed"));
  } else {
    box.dataset.entered = "yes";
    state.set({ where: typed || null, page: 1 }, { push: true });
  }
}

export function mountFilter() {
  box.onkeydown = (event) => {
    if (event.key === "Enter" && !event.isComposing) enter();
    if (event.key === "Escape") box.blur();
  };
  state.watch(["where"], () => {
    restore();
    $("#explanation").hidden = true; // It is about the last filter, and the answer to this one may take long.
  });
  restore();
  bind("/", "filter", () => box.select());
}
