// One block of a transcript. Of a long text some pieces are shown, and a gap says how much lies between them.

import { ask } from "./api.js";
import { counted, element } from "./parts.js";

const ROLES = ["system", "developer", "user", "assistant", "tool"];

function run([text, match]) {
  if (match === null) return text;
  const mark = element("mark", {}, text);
  mark.dataset.match = match;
  return mark;
}

function picture(src, label) {
  const image = element("img", { src, alt: label || "a picture", loading: "lazy" });
  const button = element("button", { className: "picture", title: "Enlarge", ariaPressed: false }, image);
  button.onclick = () => {
    button.ariaPressed = button.ariaPressed !== "true";
  };
  image.onerror = () => button.replaceWith(element("span", { className: "faint" }, "This picture cannot be read."));
  return button;
}

export class BlockView {
  #pieces = new Map();
  #gaps = [];
  #text = element("div", { className: "said" });

  // source: the parameters that name the block.
  constructor({ kind, label, role, isInCall, cuts, runs }, source, signal) {
    Object.assign(this, { cuts, source, signal });
    const speaker = role === null ? "" : `spoken by-${ROLES.includes(role) ? role : "other"}`;
    this.element = element("div", { className: `block is-${kind} ${speaker} ${isInCall ? "in-call" : ""}` });
    if (kind === "turn") this.element.append(element("b", { className: "role" }, role));
    if (label) this.element.append(element("span", { className: "label" }, label));
    if (kind === "picture") this.element.append(picture(this.#url("picture"), label));
    if (!runs.length) return;
    this.element.append(this.#text);
    this.#add(0, runs);
  }

  #url(route) {
    const parameters = Object.entries(this.source).filter(([, value]) => value !== null);
    return `/api/transcript/${route}?${new URLSearchParams(parameters)}`;
  }

  #shown = () => [...this.#pieces.keys()].sort((one, other) => one - other);

  anchor = (piece) => this.#pieces.get(piece) ?? this.element;

  // The last piece that begins above a height in the window.
  pieceAt = (top) => this.#shown().findLast((piece) => this.anchor(piece).getBoundingClientRect().top <= top) ?? 0;

  async show(piece) {
    if (this.#pieces.has(piece) || piece <= 0 || piece >= this.cuts.length - 1) return;
    const runs = await ask("transcript/piece", { ...this.source, piece }, null, this.signal);
    if (!this.#pieces.has(piece)) this.#add(piece, runs);
  }

  #add(piece, runs) {
    const span = element("span", { className: "piece" });
    for (const each of runs) span.append(run(each));
    // The gaps are made anew, and the keys must stay with the transcript when the button that had them goes.
    if (this.#text.contains(document.activeElement)) this.element.closest("[tabindex]").focus({ preventScroll: true });
    this.#text.insertBefore(span, this.#pieces.get(this.#shown().find((other) => other > piece)) ?? null);
    this.#pieces.set(piece, span);
    for (const gap of this.#gaps.splice(0)) gap.remove();
    const shown = [...this.#shown(), this.cuts.length - 1];
    for (const [at, before] of shown.slice(0, -1).entries()) {
      if (shown[at + 1] === before + 1) continue;
      this.#gaps.push(this.#gap(before + 1, shown[at + 1]));
      this.anchor(before).after(this.#gaps.at(-1));
    }
  }

  #gap(first, stop) {
    const button = (label, piece) => element("button", { onclick: () => this.show(piece) }, label);
    const count = element("span", {}, `${counted(this.cuts[stop] - this.cuts[first])} more characters`);
    const last = stop === this.cuts.length - 1 ? "Show the end" : "Show the last of them";
    const buttons =
      stop - first > 1 ? [button("Show more", first), button(last, stop - 1)] : [button("Show them", first)];
    const save = element("a", { href: this.#url("text"), download: "text.txt" }, "Save the whole text");
    return element("div", { className: "gap" }, count, ...buttons, save);
  }
}
