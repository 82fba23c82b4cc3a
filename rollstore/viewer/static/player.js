// One episode along its timeline: its cameras, texts and plots, all at one moment.

import { cameras } from "./cameras.js";
import { Clock } from "./clock.js";
import { choiceBar, trimNote } from "./editing.js";
import { asker, hasChanged, Values } from "./feeds.js";
import { pane } from "./panes.js";
import { element } from "./parts.js";
import { Playhead } from "./playhead.js";
import { plot } from "./plot.js";
import * as state from "./state.js";
import { texts } from "./texts.js";
import { timeline } from "./timeline.js";
import { button, transport } from "./transport.js";

const WIDE_PIXELS = 720; // From here on, the cameras stay beside the plots.

async function described(ask) {
  const about = await ask("player");
  const clocks = Object.entries(about.clocks).map(async ([axis, clock]) => {
    return [axis, new Clock(clock, clock.rate ? null : new Float64Array(await ask("times", { axis })))];
  });
  return { about, clocks: Object.fromEntries(await Promise.all(clocks)) };
}

function notes({ about: { isSeconds, stepsPerSecond, apart } }) {
  const found = [
    !isSeconds &&
      `No clock or frame rate is known, so the timeline counts steps, and plays ${stepsPerSecond} a second.`,
    apart.length && `Not shown, because no clock places them among the steps: ${apart.join(", ")}.`,
  ];
  return found.filter(Boolean).map((text) => element("div", { className: "note faint" }, text));
}

// A pair has its plot and also one for each of its fields, and the URL says which are shown.
function plots(player, fields) {
  const named = (name) => fields.find((field) => field.name === name);
  const paired = (name) => player.about.pairs.find((pair) => pair.action === name || pair.state === name);
  const turn = (text, apart) => button(text, "", () => state.set({ apart, max: null }), "quiet");
  const made = fields.flatMap((field) => {
    const pair = paired(field.name);
    if (!pair) return [{ pane: plot(player, [field], false, []) }];
    if (pair.state === field.name) return [];
    const both = [named(pair.state), field];
    const each = both.map((one) => ({ pane: plot(player, [one], false, [turn("overlay", null)]), isApart: true }));
    return [{ pane: plot(player, both, pair.isNamed, [turn("separate", 1)]), isApart: false }, ...each];
  });
  const root = element("div", { className: "plots" });
  const follow = () => {
    const shown = made.filter(({ isApart }) => isApart !== (state.get("apart") === null));
    root.replaceChildren(...shown.map((each) => each.pane));
  };
  state.watch(["apart"], follow, player.signal);
  follow();
  return root;
}

export async function mount(root, episode, { signal, isMain }) {
  const ask = asker(episode, signal);
  const found = await described(ask).catch((error) => (hasChanged(error) ? null : Promise.reject(error)));
  if (!found?.about.fields.length || signal.aborted) return;
  // An edit is sent without the signal, so that its outcome is told even if the episode is shown anew meanwhile.
  const player = new Playhead({ ...found, episode, ask, send: asker(episode), signal, isMain });
  const { fields } = found.about;
  const [seen, written, numbers] = ["camera", "text", "numbers"].map((kind) =>
    fields.filter((field) => field.kind === kind),
  );
  const byClock = Map.groupBy([...written, ...numbers], ({ clock }) => clock);
  player.values = Object.fromEntries([...byClock].map(([clock, some]) => [clock, new Values(player, clock, some)]));
  player.sources.push(...Object.values(player.values));

  const top = pane(
    "timeline",
    transport(player),
    timeline(player),
    choiceBar(player),
    ...trimNote(player),
    ...notes(player),
  );
  const side = element("div", { className: "side" });
  if (seen.length) side.append(cameras(player, seen));
  if (written.length) side.append(texts(player, written));
  const stage = element("div", { className: "stage" }, side, plots(player, numbers));
  const whole = element("div", { className: seen.length ? "player" : "player blind" }, top, stage);
  root.append(whole);

  // The timeline sticks to the top, and the cameras under it.
  const arrange = () => {
    whole.classList.toggle("wide", whole.clientWidth >= WIDE_PIXELS);
    whole.style.setProperty("--timeline", `${top.offsetHeight}px`);
  };
  const observer = new ResizeObserver(() => requestAnimationFrame(arrange));
  observer.observe(top);
  signal.addEventListener("abort", () => observer.disconnect());
  arrange();
  player.start();
}
