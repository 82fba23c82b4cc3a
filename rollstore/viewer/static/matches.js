// Going from one match of the search to the next, through the whole transcript.

import { bind } from "./keys.js";
import { counted, element } from "./parts.js";
import * as state from "./state.js";

export function matchBar(transcript, isMain, signal) {
  const count = element("output", { className: "faint" });
  const buttons = [
    ["Previous", -1],
    ["Next", 1],
  ].map(([label, by]) => element("button", { ariaLabel: `${label} match`, onclick: () => move(by) }, label));
  const bar = element("span", { className: "bar matches", hidden: true }, count, ...buttons);
  let current = null;
  let keys = null;

  function draw() {
    const all = `${counted(transcript.matches)} ${transcript.matches === 1 ? "match" : "matches"}`;
    count.textContent = current === null ? all : `${counted(current + 1)} of ${all}`;
    bar.hidden = transcript.source.search === null;
    for (const button of buttons) button.disabled = !transcript.matches;
  }

  async function move(by) {
    if (!transcript.matches) return;
    current = ((current ?? (by > 0 ? -1 : 0)) + by + transcript.matches) % transcript.matches;
    draw();
    if (isMain) state.set({ match: current + 1 });
    await transcript.goToMatch(current);
  }

  // Call it when the search has changed. It goes to the first match, or else takes up the one that the URL has.
  async function begin(goesToFirst) {
    const kept = isMain && !goesToFirst ? Number(state.get("match")) - 1 : -1;
    current = Number.isInteger(kept) && kept >= 0 && kept < transcript.matches ? kept : null;
    if (isMain && goesToFirst) state.set({ match: null });
    transcript.markMatch(current);
    draw();
    keys?.abort();
    keys = new AbortController();
    const next = (event) => move(event.key === "n" ? 1 : -1);
    if (isMain && transcript.matches) bind(["n", "p"], "match", next, AbortSignal.any([signal, keys.signal]));
    if (goesToFirst) await move(1);
  }
  return { bar, begin };
}
