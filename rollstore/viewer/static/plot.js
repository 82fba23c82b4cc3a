// One plot: the lines of a field, or those of a state with its action dashed over them.

import { chart, MARGIN } from "./chart.js";
import { clamp } from "./clock.js";
import { latest } from "./feeds.js";
import { Legend, setting } from "./legend.js";
import { pane } from "./panes.js";
import { counted, element, setText } from "./parts.js";
import { pointing } from "./pointing.js";
import * as state from "./state.js";
import { button } from "./transport.js";

const widthOf = ({ shape }) => shape.reduce((product, size) => product * size, 1);

function labelOf({ name, shape, names, isRagged }, dimension) {
  if (!shape.length) return isRagged ? "rows" : name;
  const place = shape.map((size, axis) => Math.floor(dimension / widthOf({ shape: shape.slice(axis + 1) })) % size);
  if (!names) return `[${place}]`;
  return shape.length > 1 ? `[${place.slice(0, -1)}] ${names[place.at(-1)]}` : names[dimension];
}

function rowsOf([field, action], isNamed, first, count) {
  const partner = (line) => (isNamed ? action.names.indexOf(field.names[line]) : line);
  const label = (line) => (action?.names && !field.names ? action.names[line] : labelOf(field, first + line));
  const rows = Array.from({ length: count }, (_, line) => {
    return { key: first + line, label: label(line), lines: action ? [line, partner(line)] : [line] };
  });
  for (const [line, name] of isNamed ? action.names.entries() : []) {
    if (!rows.some(({ lines }) => lines[1] === line)) rows.push({ key: rows.length, label: name, lines: [-1, line] });
  }
  return rows;
}

// A field's lines in the view. Where its clock has a gap that can be seen, they get a point that is no number.
async function fetched(player, field, first, pixels) {
  const [clock, [from, to]] = [player.clocks[field.clock], player.view];
  const edges = clock.edges(player.view, pixels, field.count);
  if (!edges.length) return null;
  const table = new Float64Array(await player.ask("lines", { field: field.name, first }, { edges }));
  const starts = edges.slice(0, -1);
  const points = starts.flatMap((entry, at) => {
    const time = clock.timeOf(entry);
    const isBroken = at && clock.isOld(entry - 1, time) && time - clock.timeOf(entry - 1) > (2 * (to - from)) / pixels;
    return isBroken ? [-1, at] : [at];
  });
  const row = (number) => Float64Array.from(points, (at) => (at < 0 ? Number.NaN : table[number * starts.length + at]));
  const most = Math.max(...starts.map((entry, at) => edges[at + 1] - entry));
  const x = points.map((at) => clock.timeOf(starts[at] ?? 0));
  const lines = Array.from({ length: (table.length / starts.length - 1) / 2 }, (_, line) => {
    const low = row(1 + 2 * line);
    return { x, low, high: most > 1 ? row(2 + 2 * line) : low, hasDots: most === 1 && starts.length < pixels / 8 };
  });
  return { lines, most, marks: starts.filter((_, at) => table[at]).map((entry) => clock.timeOf(entry)) };
}

function partChooser(part, width, most) {
  const go = (first) => part.set(clamp(Math.round(first) || 0, 0, width - most));
  const first = element("input", { type: "number", ariaLabel: "First dimension", min: 0, max: width - most });
  first.onchange = () => go(first.valueAsNumber);
  const turn = (text, title, by) => button(text, title, () => go(first.valueAsNumber + by), "quiet");
  const rest = element("span");
  const turns = [turn("‹", "Earlier dimensions", -most), turn("›", "Later dimensions", most)];
  const made = element("div", { className: "bar dimensions faint" }, "dimensions", first, rest, ...turns);
  const show = (from) => {
    [first.value, rest.textContent] = [from, `to ${counted(from + most - 1)} of ${counted(width)}`];
  };
  return { made, show };
}

// extras: more for the heading.
export function plot(player, fields, isNamed, extras) {
  const [field, action] = fields;
  const name = action ? `${action.name} over ${field.name}` : field.name;
  const [width, most, part] = [widthOf(field), player.about.mostLines, setting("from", name)];
  const track = element("div", { className: "track" });
  track.style.inset = `0 ${MARGIN.right}px ${MARGIN.bottom}px ${MARGIN.left}px`;
  const holder = element("div", { className: width > 1 ? "chart tall" : "chart" }, track);
  const [drawn, legend] = [chart(holder, player.signal), new Legend(player, name, fields, draw)];
  const [reduced, age] = ["reduced", "age"].map((className) => element("span", { className }));
  const chooser = width > most ? partChooser(part, width, most) : null;
  let [first, data, isSeen, loaded] = [null, [], false, null];

  function draw() {
    if (!isSeen) return;
    const hidden = legend.hidden;
    const rows = legend.rows.filter(({ key }) => !hidden.has(key));
    const lines = rows.flatMap((row) =>
      row.lines.flatMap((line, at) => {
        const isStepped = width === 1 || !fields[at].dtype.includes("float");
        const isFaint = rows.includes(legend.pointed) && row !== legend.pointed;
        return data[at]?.lines[line]
          ? [{ ...data[at].lines[line], colour: row.colour, isDashed: at > 0, isStepped, isFaint }]
          : [];
      }),
    );
    const marks = data.flatMap((each) => each?.marks ?? []);
    const merged = Math.max(...data.map((each) => each?.most ?? 1));
    const notes = [merged > 1 && `each pixel spans the lowest to the highest of up to ${counted(merged)} entries`];
    reduced.textContent = [...notes, marks.length && "red marks are NaN or infinite"].filter(Boolean).join("; ");
    drawn.show({ range: player.view, lines, marks, isWhole: !player.about.isSeconds });
  }

  const load = latest(async () => {
    const [from, pixels] = [first, Math.max(track.clientWidth, 50)];
    const key = String([player.view, from, pixels]);
    if (!isSeen || key === loaded) return;
    const found = await Promise.all(fields.map((each) => fetched(player, each, from, pixels)));
    if (from !== first) return;
    [data, loaded] = [found, key];
    draw();
  }, player.signal);

  function showValues() {
    if (!isSeen && player.isPlaying) return;
    legend.showValues();
    setText(age, player.ageOf(field));
  }

  function refresh() {
    const wanted = clamp(Math.round(Number(part.get())) || 0, 0, Math.max(width - most, 0));
    if (wanted !== first) {
      [first, data, loaded] = [wanted, [], null];
      player.values[field.clock].showFrom(field, first);
      legend.build(rowsOf(fields, isNamed, first, Math.min(width, most)));
      chooser?.show(first);
    }
    legend.follow();
    showValues();
    draw();
    load();
  }

  const toggles = [
    button("all", "Show all lines", () => legend.showOnly(legend.rows), "quiet"),
    button("none", "Hide all lines", () => legend.showOnly([]), "quiet"),
  ];
  const heading = element(
    "div",
    { className: "bar" },
    element("h3", { title: name }, name),
    ...(width > 1 ? toggles : []),
    ...extras,
  );
  const pairing = `solid and left: ${field.name}; dashed and right: ${action?.name}; paired by ${isNamed ? "name" : "position"}`;
  const notes = element(
    "div",
    { className: "notes faint" },
    ...(action ? [element("span", {}, pairing)] : []),
    reduced,
    age,
  );
  const made = pane(`plot-${name}`, heading, ...(chooser ? [chooser.made] : []), holder, notes, legend.element);
  made.classList.add("plot");

  // A plot is fetched and drawn only while it can be seen, since an episode may have hundreds.
  const seeing = new IntersectionObserver((changes) => {
    isSeen = changes.at(-1).isIntersecting;
    refresh();
  });
  const sizing = new ResizeObserver(load);
  seeing.observe(made);
  sizing.observe(track);
  player.signal.addEventListener("abort", () => [seeing, sizing].map((observer) => observer.disconnect()));
  pointing(player, track, false);
  player.on("view", refresh);
  player.on("move values", showValues);
  state.watch(["hidden", "from"], refresh, player.signal);
  refresh();
  return made;
}
