// The chart of returns. A point stands for a stretch of episodes, and knows which have its lowest and highest value.

import { pane } from "./panes.js";
import { counted, element, written } from "./parts.js";
import * as state from "./state.js";

const EDGE = { top: 8, right: 8, bottom: 18 };
const NEAR_PIXELS = 6;

// Round values for the grid.
function ticks(low, high, most) {
  const rough = (high - low) / most;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = [1, 2, 5, 10].map((each) => each * power).find((each) => each >= rough);
  const all = Array.from({ length: most + 1 }, (_, at) => Number(((Math.ceil(low / gap) + at) * gap).toPrecision(15)));
  return all.filter((value) => value <= high);
}

function scales(points, width, height) {
  const least = Math.min(...points.map((point) => point.low.value));
  const most = Math.max(...points.map((point) => point.high.value));
  const room = least === most ? Math.abs(most) / 2 || 1 : 0;
  const [low, high] = [least - room, most + room];
  const grid = ticks(low, high, Math.max(Math.floor(height / 28), 3));
  const left = 12 + 6 * Math.max(1, ...grid.map((value) => written(value).length));
  const x = (at) => left + ((at + 0.5) / points.length) * (width - left - EDGE.right);
  const y = (value) => EDGE.top + ((high - value) / (high - low)) * (height - EDGE.top - EDGE.bottom);
  return { grid, left, x, y };
}

// The extreme that is under the pointer. Failing that, the one at the tip of the nearest spike.
function pointedAt(points, { x, y }, across, down) {
  const usual = y(points.map((point) => point.mean).toSorted((a, b) => a - b)[points.length >> 1]);
  const tips = points.flatMap((point, at) =>
    [point.high, point.low].map((extreme) => {
      const [aside, tip] = [x(at) - across, y(extreme.value)];
      const beyond = Math.max(Math.min(tip, usual) - down, down - Math.max(tip, usual), 0);
      const toTip = Math.hypot(aside, tip - down);
      return {
        ...extreme,
        at,
        distance: toTip <= NEAR_PIXELS ? toTip - NEAR_PIXELS : Math.hypot(aside, beyond) + toTip / 100,
      };
    }),
  );
  return tips.reduce((best, each) => (each.distance < best.distance ? each : best));
}

function caption({ points, drawn, episodes, leftOut }) {
  const what = drawn === "length" ? "Length" : "Return";
  const merged = episodes > points.length ? ": mean and range" : "";
  return `${what} by episode${merged}${leftOut ? ` (${counted(leftOut)} with no finite one)` : ""}`;
}

export function returnsChart(open) {
  const title = element("h3");
  const canvas = element("canvas", { role: "img", ariaLabel: "Returns by episode" });
  const root = pane("returns", title, element("div", { id: "returns" }, canvas));
  const pen = canvas.getContext("2d");
  let curve = { points: [] };
  let scale = null;
  let pointed = null;

  function dot(at, value, radius, colour) {
    pen.fillStyle = colour;
    pen.beginPath();
    pen.arc(scale.x(at), scale.y(value), radius, 0, 2 * Math.PI);
    pen.fill();
  }

  function paintAxes(width, height, colour) {
    Object.assign(pen, { font: "10px system-ui", textAlign: "right", textBaseline: "middle" });
    for (const value of scale.grid) {
      pen.fillStyle = colour("line");
      pen.fillRect(scale.left, Math.round(scale.y(value)), width - scale.left - EDGE.right, 1);
      pen.fillStyle = colour("faint");
      pen.fillText(written(value), scale.left - 6, scale.y(value));
    }
    pen.fillText(`#${curve.points.at(-1).last}`, width - EDGE.right, height - 6);
    pen.textAlign = "left";
    pen.fillText(`#${curve.points[0].first}`, scale.left, height - 6);
  }

  function paint() {
    const { clientWidth: width, clientHeight: height } = canvas;
    const { points } = curve;
    title.textContent = pointed ? `Episode ${pointed.id}: ${written(pointed.value)}` : caption(curve);
    title.title = caption(curve);
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    if (!points.length) return;
    const style = getComputedStyle(canvas);
    const colour = (name) => style.getPropertyValue(`--${name}`);
    const isMerged = curve.episodes > points.length;
    scale = scales(points, width, height);
    const { x, y } = scale;
    pen.scale(devicePixelRatio, devicePixelRatio);
    paintAxes(width, height, colour);
    Object.assign(pen, { fillStyle: colour("accent"), strokeStyle: colour("accent"), globalAlpha: 0.4 });
    const breadth = Math.max(x(1) - x(0), 1.5);
    pen.beginPath();
    for (const [at, { low, high }] of points.entries()) {
      pen.rect(x(at) - breadth / 2, y(high.value), breadth, y(low.value) - y(high.value));
    }
    pen.fill();
    pen.globalAlpha = isMerged ? 1 : 0.5;
    pen.beginPath();
    for (const [at, { mean }] of points.entries()) pen.lineTo(x(at), y(mean));
    pen.stroke();
    pen.globalAlpha = 1;
    for (const [at, { first, last, mean }] of points.entries()) {
      if (!isMerged) dot(at, mean, points.length > 100 ? 1.5 : 2.5, colour("accent"));
      if (state.id() === null || state.id() < first || state.id() > last) continue;
      pen.fillStyle = colour("text");
      pen.fillRect(x(at) - 0.5, EDGE.top, 1, height - EDGE.top - EDGE.bottom);
    }
    if (pointed) dot(pointed.at, pointed.value, 4, colour("bad"));
  }

  function point(event) {
    pointed = event && curve.points.length ? pointedAt(curve.points, scale, event.offsetX, event.offsetY) : null;
    paint();
  }

  canvas.onpointermove = point;
  canvas.onpointerleave = () => point(null);
  canvas.onclick = (event) => {
    point(event);
    if (pointed) open(pointed.id);
  };
  new ResizeObserver(paint).observe(canvas);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", paint);
  state.watch(["episode"], paint);

  function draw(returns) {
    curve = returns;
    point(null);
  }
  return { root, draw };
}
