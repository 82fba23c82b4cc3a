// Titled boxes, of which one can fill the window.

import { bind } from "./keys.js";
import { element } from "./parts.js";
import * as state from "./state.js";

// It is an element of its own kind, so that it learns when it joins the page.
class Pane extends HTMLElement {
  // The panes of an episode that is shown beside the open one have the same ids as that one's.
  get key() {
    return this.closest(".beside") ? `beside-${this.dataset.pane}` : this.dataset.pane;
  }

  connectedCallback() {
    this.follow();
  }

  follow() {
    const isLarge = this.classList.toggle("maximised", state.get("max") === this.key);
    const label = isLarge ? "Restore" : "Maximise";
    Object.assign(this.querySelector(":scope > header > .maximise"), { ariaLabel: label, title: label });
  }

  toggle() {
    state.set({ max: state.get("max") === this.key ? null : this.key }, { push: true });
  }
}
customElements.define("view-pane", Pane);

// title: a text, or an element with controls. The children lie in a column, after the header.
export function pane(id, title, ...children) {
  const button = element("button", { className: "maximise quiet" });
  const header = element("header", {}, typeof title === "string" ? element("h3", {}, title) : title, button);
  const made = element("view-pane", { className: "pane", role: "region", ariaLabel: id }, header, ...children);
  made.dataset.pane = id;
  button.onclick = (event) => {
    made.toggle();
    if (event.detail) button.blur(); // After a click with the mouse, space is for playing.
  };
  return made;
}

state.watch(["max"], () => {
  for (const each of document.querySelectorAll("view-pane")) each.follow();
});
bind("Escape", null, () => state.set({ max: null }, { push: true }));
