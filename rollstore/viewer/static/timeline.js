// The timeline: a ruler, and a lane for each clock, for rewards, for each field with missing entries and each label.

import { colourOf, share, ticks } from "./chart.js";
import { latest } from "./feeds.js";
import { counted, element } from "./parts.js";
import { placed, pointing } from "./pointing.js";

const TICK_PIXELS = 6; // With more room than this, each entry has a tick.

const span = (player, className, from, to, title = "") =>
  placed(player, element("div", { className: `span ${className}`, title }), from, to);

function ruler(player, pixels) {
  const { isSeconds } = player.about;
  // A label that the end of the ruler would cut could be read as another number.
  const fits = ([time, text]) => (1 - share(time, ...player.view)) * pixels > 7 * text.length + 16;
  return ticks(...player.view, pixels / 70, isSeconds ? 0 : 1)
    .filter(fits)
    .map(([time, text]) =>
      placed(player, element("span", { className: "tick" }, isSeconds ? `${text} s` : text), time),
    );
}

function entries(player, clock, pixels) {
  const edges = clock.edges(player.view, pixels);
  const made = [span(player, "running", clock.timeOf(0), clock.timeOf(clock.count))];
  if (!edges.length) return made;
  if (edges.at(-1) - edges[0] < pixels / TICK_PIXELS) {
    made.push(...edges.slice(0, -1).map((entry) => span(player, "entry", clock.timeOf(entry))));
  }
  // Gaps that lie within a pixel of each other are drawn as one.
  const [gaps, pixel] = [[], (player.view[1] - player.view[0]) / pixels];
  for (const entry of clock.gapsBetween(edges[0], edges.at(-1))) {
    const [from, to] = [clock.timeOf(entry - 1) + clock.period, clock.timeOf(entry)];
    if (from - gaps.at(-1)?.to < pixel) Object.assign(gaps.at(-1), { to, title: "several gaps" });
    else gaps.push({ from, to, title: `no entry for ${player.written(to - clock.timeOf(entry - 1))}` });
  }
  return [...made, ...gaps.map(({ from, to, title }) => span(player, "gap", from, to, title))];
}

function fieldSpan(player, field, kind, [start, stop, value], edges, colours) {
  const clock = player.clocks[field.clock];
  const isCut = (start > 0 && start === edges[0]) || (stop < field.count && stop === edges.at(-1));
  const where = `${field.clock === "step" ? "steps" : "entries"} ${start}:${stop}${isCut ? ", of those in view" : ""}`;
  const times = [clock.timeOf(start), clock.timeOf(stop)];
  if (kind !== "label") return span(player, kind, ...times, `${kind} in ${where}`);
  if (value === undefined) return withText(span(player, "many", ...times), "too many values to show; zoom in");
  const made = withText(span(player, "label", ...times, `${value} in ${where}`), value);
  if (!colours.has(value)) colours.set(value, colourOf(colours.size));
  made.style.setProperty("--colour", colours.get(value));
  if (field.clock === "step" && start < player.episode.length) Object.assign(made.dataset, { start, stop });
  return made;
}

function withText(made, text) {
  made.append(element("span", {}, text));
  return made;
}

function fieldLane(player, field, kind, width) {
  const lane = element("div", { className: "lane" });
  const colours = new Map(); // A value keeps its colour in every view.
  let [spans, within] = [[], []];
  const draw = () =>
    lane.replaceChildren(...spans.map((each) => fieldSpan(player, field, kind, each, within, colours)));
  const load = latest(async () => {
    const edges = player.clocks[field.clock].edges(player.view, width(), field.count);
    spans = edges.length ? await player.ask("spans", { field: field.name, kind }, { edges }) : [];
    within = edges;
    draw();
  }, player.signal);
  const refresh = () => {
    draw();
    load();
  };
  return { name: field.name, note: kind === "missing" ? "missing" : "", lane, refresh };
}

function drawnLane(name, note, className, children) {
  const lane = element("div", { className: `lane ${className}` });
  return { name, note, lane, refresh: () => lane.replaceChildren(...children()) };
}

export function timeline(player) {
  const { fields, isSeconds } = player.about;
  const track = element("div", { className: "track" });
  const width = () => Math.max(track.clientWidth, 50);
  const clockLane = ([axis, clock]) => {
    const rate = isSeconds && clock.count > 1 ? `${Number((1 / clock.period).toPrecision(3))} Hz` : "";
    const gaps = clock.gaps.length ? `, ${counted(clock.gaps.length)} ${clock.gaps.length > 1 ? "gaps" : "gap"}` : "";
    return drawnLane(axis, rate + gaps, "", () => entries(player, clock, width()));
  };
  const fieldLanes = (kind, has) => fields.filter(has).map((field) => fieldLane(player, field, kind, width));
  const hint = () => [element("span", { className: "hint" }, "drag here to loop, trim or label steps")];
  const lanes = [
    drawnLane("", isSeconds ? "seconds" : "steps", "ruler", () => ruler(player, width())),
    ...(player.episode.length ? [drawnLane("range", "", "chooser", hint)] : []),
    ...Object.entries(player.clocks)
      .filter(([, { count }]) => count)
      .map(clockLane),
    ...fieldLanes("nonzero", ({ isReward }) => isReward),
    ...fieldLanes("label", ({ isLabel }) => isLabel),
    ...fieldLanes("missing", ({ hasMissing, isLabel }) => hasMissing && !isLabel),
  ];
  const names = lanes.map(({ name, note, lane }) => {
    lane.dataset.lane = name;
    return element("div", { title: `${name} ${note}` }, name, " ", element("span", { className: "faint" }, note));
  });
  track.append(...lanes.map(({ lane }) => lane));
  pointing(player, track, true);

  let drawnWidth = null;
  const refresh = () => {
    if (!track.clientWidth) return;
    drawnWidth = width();
    for (const lane of lanes) lane.refresh();
  };
  const observer = new ResizeObserver(() => drawnWidth === width() || refresh());
  observer.observe(track);
  player.signal.addEventListener("abort", () => observer.disconnect());
  player.on("view", refresh);
  return element("div", { className: "lanes" }, element("div", { className: "names" }, ...names), track);
}
