// A line chart on a canvas. It is drawn again when its data, its size or the colour scheme changes.

import { element } from "./parts.js";

export const MARGIN = { left: 56, right: 12, top: 8, bottom: 18 };
const FONT = "10px system-ui, sans-serif";

// Neighbours differ in hue by the golden angle, and in lightness too. All are legible on white and on black.
export const colourOf = (at) => `oklch(${[0.6, 0.72, 0.52, 0.66][at % 4]} 0.17 ${(255 + at * 137.508) % 360})`;

// About `count` round numbers within a range, each with its label.
export function ticks(from, to, count, least = 0) {
  const rough = Math.max((to - from) / Math.max(count, 1), least);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.ceil(from / gap);
  const length = Math.min(Math.floor(to / gap) - first + 1, 100) || 0;
  return Array.from({ length }, (_, at) => {
    const value = Number(((first + at) * gap).toPrecision(15));
    const isLong = String(value).length > 8 && value.toExponential().length < String(value).length;
    return [value, isLong ? value.toExponential() : String(value)];
  });
}

// A canvas that fills `holder`. `paint(context, width, height, colour)` works in CSS pixels, and `colour` resolves
// the names of CSS variables. The result asks for a new painting.
function surface(holder, paint, signal) {
  const canvas = element("canvas", { style: "position: absolute; inset: 0; width: 100%; height: 100%" });
  holder.style.position = "relative";
  holder.prepend(canvas);
  const repaint = () => {
    const { clientWidth: width, clientHeight: height } = holder;
    if (!width || !height) return;
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    const [context, style] = [canvas.getContext("2d"), getComputedStyle(holder)];
    context.scale(canvas.width / width, canvas.height / height);
    context.font = FONT;
    paint(context, width, height, (name) => (name.startsWith("--") ? style.getPropertyValue(name) : name));
  };
  const observer = new ResizeObserver(repaint);
  observer.observe(holder);
  signal?.addEventListener("abort", () => observer.disconnect());
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", repaint, { signal });
  return repaint;
}

// `holder` is an element with a height. `show` takes:
//   range: [from, to] along x.
//   lines: each {x, low, high, colour}, and perhaps isDashed, isStepped, hasDots, isFaint. A point runs from
//     `low` to `high` (by default `low`), and one that is not a finite number leaves a gap.
//   marks: the x of each red mark along the top.
//   isWhole: whether x has ticks at whole numbers only.
export function chart(holder, signal) {
  let shown = { range: [0, 1], lines: [] };
  let [bottom, top] = [0, 1];
  const across = (x, width) => MARGIN.left + share(x, ...shown.range) * (width - MARGIN.left - MARGIN.right);
  const down = (y, height) => MARGIN.top + share(y, top, bottom) * (height - MARGIN.top - MARGIN.bottom);

  function paint(context, width, height, colour) {
    const [toX, toY] = [(x) => across(x, width), (y) => down(y, height)];
    const [inner, floor] = [width - MARGIN.left - MARGIN.right, height - MARGIN.bottom];
    const label = (text, x, y, textAlign, most) => {
      Object.assign(context, { fillStyle: colour("--faint"), textAlign }).fillText(text, x, y, most);
      context.fillStyle = colour("--line");
    };
    for (const [y, text] of ticks(bottom, top, height / 32)) {
      label(text, MARGIN.left - 5, toY(y) + 3, "right", MARGIN.left - 6);
      context.fillRect(MARGIN.left, Math.round(toY(y)), inner, 1);
    }
    for (const [x, text] of ticks(...shown.range, inner / 70, shown.isWhole ? 1 : 0)) {
      label(text, toX(x), height - 4, "center", 70);
      context.fillRect(Math.round(toX(x)), MARGIN.top, 1, floor - MARGIN.top);
    }
    context.rect(MARGIN.left - 3, 0, inner + 6, floor + 3);
    context.clip();
    for (const line of shown.lines) {
      context.strokeStyle = context.fillStyle = colour(line.colour);
      context.globalAlpha = line.isFaint ? 0.18 : 1;
      stroke(context, line, toX, toY);
    }
    Object.assign(context, { globalAlpha: 1, fillStyle: colour("--bad") });
    for (const x of shown.marks ?? []) context.fillRect(toX(x) - 1, 0, 2, MARGIN.top - 2);
  }

  const repaint = surface(holder, paint, signal);
  return {
    show(data) {
      const [from, to] = data.range;
      shown = { ...data, range: from < to ? [from, to] : [from - 1, from + 1] };
      const [low, high] = extremes(data.lines);
      Object.assign(holder.dataset, { low, high });
      const room = high / 25 - low / 25 || Math.abs(low) / 10 || 1;
      [bottom, top] = low <= high ? [low - room, high + room] : [0, 1];
      repaint();
    },
  };
}

// Halves are taken, since the distance between two large numbers can overflow.
export const share = (value, from, to) => (value / 2 - from / 2) / (to / 2 - from / 2);

function extremes(lines) {
  let [least, most] = [Infinity, -Infinity];
  for (const { low, high = low } of lines) {
    for (let at = 0; at < low.length; at++) {
      if (Number.isFinite(low[at])) [least, most] = [Math.min(least, low[at]), Math.max(most, high[at])];
    }
  }
  return [least, most];
}

function stroke(context, { x, low, high = low, isDashed, isStepped, hasDots }, toX, toY) {
  const has = (at) => Number.isFinite(low[at]);
  context.beginPath();
  for (let at = 0; at < x.length; at++) {
    if (!has(at)) continue;
    const [left, y] = [toX(x[at]), toY(low[at])];
    if (!has(at - 1)) context.moveTo(left, y);
    else if (isStepped) context.lineTo(left, toY(high[at - 1]));
    context.lineTo(left, y);
    if (high[at] !== low[at]) context.lineTo(left, toY(high[at]));
    // A value between two gaps has no line.
    if (hasDots || !(has(at - 1) || has(at + 1))) context.fillRect(left - 1.5, y - 1.5, 3, 3);
  }
  // Lines of one pixel are drawn many times faster, which counts where each pixel has its own extremes.
  Object.assign(context, { lineWidth: high === low ? 1.4 : 1, lineJoin: "bevel" });
  context.setLineDash(isDashed ? [4, 3] : []);
  context.stroke();
}
