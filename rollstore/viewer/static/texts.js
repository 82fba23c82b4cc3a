// The fields of text, as they are at the current step.

import { pane } from "./panes.js";
import { counted, element, setText } from "./parts.js";

function line(player, field) {
  const [text, more] = [element("span"), element("button", { className: "quiet more" })];
  const source = player.values[field.clock];
  let whole = null; // the one entry that the user has asked to see in full

  function show() {
    const value = whole && whole.entry === player.entryOf(field) ? whole.value : source.of(field);
    const isText = typeof value !== "string";
    setText(text, isText ? value.text : value);
    text.classList.toggle("lacking", !isText);
    more.hidden = !value.more;
    if (value.more) setText(more, `… ${counted(value.more)} more characters`);
  }

  more.onclick = async () => {
    player.pause();
    const entry = player.entryOf(field);
    const [row] = await player.ask("values", { letters: 2 ** 40 }, { entries: [entry], firsts: { [field.name]: 0 } });
    whole = { entry, value: row[field.name] };
    show();
  };
  player.on("move values", show);
  return element("div", {}, element("dt", {}, field.name), element("dd", {}, text, more));
}

export const texts = (player, fields) =>
  pane(
    "texts",
    "Text",
    element("dl", { className: "texts", tabIndex: 0 }, ...fields.map((field) => line(player, field))),
  );
