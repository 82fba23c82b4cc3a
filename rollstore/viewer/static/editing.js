// What can be done with the chosen steps: trimming the episode to them, and labelling them.

import { notice, refuse, report } from "./api.js";
import { hasChanged } from "./feeds.js";
import { counted, element } from "./parts.js";
import * as state from "./state.js";
import { button } from "./transport.js";

// The request carries the episode's stamp. `moved` is by how many steps the numbering moves if it succeeds.
async function edit(player, route, body, done, moved = null) {
  player.pause();
  const { id } = player.episode;
  const step = player.now.step;
  try {
    await player.send(route, {}, body);
  } catch (error) {
    const refusal = `Nothing was done, because episode ${id} has changed meanwhile. Look at it and choose again.`;
    return refuse(hasChanged(error) ? refusal : error.message);
  }
  if (moved !== null && player.isMain && state.get("episode") === String(id)) {
    state.set({ step: step + moved > 0 ? step + moved : null, time: null, zoom: null, loop: null });
  }
  report("");
  notice(done);
  dispatchEvent(new Event("edited"));
}

// The second click of a double click would send the edit again, or hit the button that has come in its place.
function withSingleClicks(bar) {
  const ignore = (event) => {
    if (event.detail < 2 || !event.target.matches("button")) return;
    event.preventDefault();
    event.stopPropagation();
  };
  bar.addEventListener("click", ignore, { capture: true });
  return bar;
}

export function trimNote(player) {
  const {
    id,
    trimmed: [before, after],
  } = player.episode;
  if (!before && !after) return [];
  const undo = button("Undo trim", "", () =>
    edit(player, "trim", { steps: null }, `Episode ${id} is whole again.`, before),
  );
  const text = `Trimmed: ${counted(before)} steps are hidden at the start, and ${counted(after)} at the end.`;
  return [withSingleClicks(element("div", { className: "bar trimmed faint" }, text, undo))];
}

function labelForm(player, chosen) {
  const name = element("input", { ariaLabel: "Label name", placeholder: "name", required: true, size: 9 });
  const value = element("input", { ariaLabel: "Label value", placeholder: "value", required: true, size: 12 });
  const kind = element("select", { ariaLabel: "Label kind" }, new Option("text"), new Option("number"));
  name.value = state.get("label") ?? "";
  // The kind is proposed, by the field if there is one, and the user can change it.
  name.oninput = value.oninput = () => {
    const field = player.about.fields.find((each) => each.name === name.value);
    const isNumber = field
      ? field.kind === "numbers"
      : /^(-?\d+(\.\d+)?(e-?\d+)?|true|false)$/.test(value.value.trim());
    kind.value = isNumber ? "number" : "text";
  };
  const send = (how, verb) => {
    const steps = chosen();
    if (!steps || !name.reportValidity()) return;
    state.set({ label: name.value });
    const body = { steps, name: name.value, kind: how, value: value.value };
    edit(player, "label", body, `${verb} ${name.value} in steps ${steps.join(":")} of episode ${player.episode.id}.`);
  };
  const onsubmit = (event) => {
    event.preventDefault();
    send(kind.value, "Set");
  };
  const clear = button("Unlabel", "", () => send("nothing", "Cleared"));
  return element("form", { className: "bar", onsubmit }, name, value, kind, element("button", {}, "Label"), clear);
}

export function choiceBar(player) {
  const { id, length } = player.episode;
  const start = element("input", { type: "number", ariaLabel: "Start", min: 0, max: length - 1, required: true });
  const stop = element("input", { type: "number", ariaLabel: "Stop", min: 1, max: length, required: true });
  const count = element("span", { className: "faint" });
  const typed = () => [start.valueAsNumber, stop.valueAsNumber];
  const isValid = () => start.validity.valid && stop.validity.valid && start.valueAsNumber < stop.valueAsNumber;
  const chosen = () => {
    if (isValid()) return typed();
    report(`The steps must be a range within 0:${length}, and ${start.value}:${stop.value} is not.`);
  };
  start.oninput = stop.oninput = () => isValid() && player.choose(typed());
  const trim = () => {
    const steps = chosen();
    if (steps) edit(player, "trim", { steps }, `Trimmed episode ${id} to steps ${steps.join(":")}.`, -steps[0]);
  };
  const zoom = () => player.zoom(player.choice.map((step) => player.steps.timeOf(step)));
  const range = element("span", { className: "bar" }, "Steps", start, ":", stop, count);
  const actions = [
    button("Zoom", "Zoom to these steps", zoom),
    button("Trim to these", "", trim),
    labelForm(player, chosen),
  ];
  const close = button("×", "Choose no steps", () => player.choose(null), "quiet");
  const bar = element("div", { className: "bar chosen", hidden: true }, range, ...actions, close);
  player.on("choice", () => {
    bar.hidden = !player.choice;
    if (!player.choice) return;
    if (String(typed()) !== String(player.choice)) [start.value, stop.value] = player.choice;
    count.textContent = `(${counted(player.choice[1] - player.choice[0])})`;
  });
  return withSingleClicks(bar);
}
