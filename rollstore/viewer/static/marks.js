// Marking episodes as good or bad.

import { ask, notice, report } from "./api.js";
import { identity } from "./following.js";
import { $, element } from "./parts.js";

let last = Promise.resolve();

// Marks are sent one after another, so that the last key that was pressed is the one that holds.
export async function mark(id, good) {
  const body = { id, good, identity: identity() };
  const sent = last.then(() => ask("mark", {}, body));
  last = sent.catch(() => {});
  await sent;
  report("");
  showMark(id, good);
  // A maximised pane hides the buttons.
  if ($(".maximised")) notice(`Episode ${id} is ${good === null ? "unmarked" : good ? "good" : "bad"}.`);
  dispatchEvent(new Event("edited"));
}

export function showMark(id, good) {
  for (const button of document.querySelectorAll(`.marks[data-id="${id}"] button`)) {
    button.ariaPressed = good === (button.className === "good");
  }
}

export function markButtons(id, good) {
  const buttons = [true, false].map((value) => {
    const button = element(
      "button",
      { className: value ? "good" : "bad", ariaPressed: good === value },
      value ? "Good" : "Bad",
    );
    button.onclick = () => mark(id, button.ariaPressed === "true" ? null : value);
    return button;
  });
  const marks = element("span", { className: "marks" }, ...buttons);
  marks.dataset.id = id;
  return marks;
}
