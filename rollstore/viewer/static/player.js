// One episode: its cameras in step with its plots.

import { ask } from "./api.js";
import { bind } from "./keys.js";
import { pane } from "./panes.js";
import { element, written } from "./parts.js";
import { MARGIN, literal, plot } from "./plotting.js";

const pairs = (entries) =>
  entries.map(([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, written(value))));

export async function mount(root, { id, stamp, length }, { signal, isMain }) {
  const found = await ask("player", { id, stamp }, null, signal);
  if (!length && !found.cameras.length) return;
  const episode = { ...found, last: Math.max(length - 1, 0, ...found.cameras.map((camera) => camera.count - 1)) };
  const $ = (selector) => root.querySelector(selector);
  const part = (tag, className, ...children) => element(tag, { className }, ...children);
  let [step, clock, isDrawing] = [0, null, false];
  const figures = found.cameras.map(({ name }) => element("figure", {}, element("canvas"), element("figcaption", {}, name)));
  const slider = element("input", { className: "step", type: "range", max: episode.last, value: 0 });
  const speed = part("select", "speed", ...[1, 0.25, 4, 16].map((value) => element("option", { value }, `${value}x`)));
  const bar = part("div", "bar", part("button", "play", "Play"), slider, part("output", "position"), speed);
  root.append(pane("player", "Player", part("div", "cameras", ...figures), bar, part("dl", "texts"), part("div", "plots")));

  function drawPlots() {
    root.querySelectorAll(".chart").forEach(Plotly.purge);
    $(".plots").replaceChildren();
    for (const { name, labels, steps, lines } of episode.plots) {
      const chart = element("div", { className: "chart", style: "height: 100%" });
      const holder = element("div", { className: "plot" }, chart, element("div", { className: "cursor" }));
      const onclick = ({ clientX }) => {
        const { left, width } = holder.getBoundingClientRect();
        stop();
        seek(((clientX - left - MARGIN.l) / (width - MARGIN.l - MARGIN.r)) * episode.last);
      };
      holder.addEventListener("pointerdown", onclick, true);
      $(".plots").append(holder);
      const line = { width: 1.1, shape: lines.length === 1 ? "hv" : "linear" };
      const traces = lines.map((values, at) => {
        const y = values.map((value) => (value === null ? null : Number(value))); // A missing entry leaves a gap.
        const mode = y.includes(null) ? "lines+markers" : "lines"; // A value between two gaps has no line.
        return { x: steps, y, name: literal(labels[at]), mode, line, marker: { size: 2 } };
      });
      plot(chart, name, traces, { range: [0, Math.max(episode.last, 1)] });
    }
  }

  // Frames of all cameras are fetched first and drawn together with the cursors. Steps that pass meanwhile are skipped.
  async function seek(wanted) {
    step = Math.min(Math.max(Math.round(wanted), 0), episode.last);
    if (isDrawing) return;
    const [shown, at] = [episode, step];
    isDrawing = true;
    const fetched = shown.cameras.map(async ({ name, count, entries }) => {
      const entry = entries ? entries[Math.min(at, count - 1)] : Math.min(at, count - 1);
      if (entry < 0) return null;
      const reply = await fetch(`/api/frame?${new URLSearchParams({ id, stamp, field: name, entry })}`);
      if (reply.status === 204) return null; // The frame is missing.
      if (!reply.ok) throw new Error((await reply.json()).error);
      return createImageBitmap(await reply.blob());
    });
    const frames = await Promise.all(fetched).finally(() => (isDrawing = false));
    if (shown === episode) draw(frames, at);
    if (shown !== episode || at !== step) await seek(step);
  }

  function draw(frames, at) {
    root.querySelectorAll(".cameras canvas").forEach((canvas, camera) => {
      canvas.nextSibling.textContent = episode.cameras[camera].name + (frames[camera] ? "" : " (missing)");
      if (!frames[camera]) return canvas.getContext("2d").clearRect(0, 0, canvas.width, canvas.height);
      const { width, height } = frames[camera];
      Object.assign(canvas, { width, height, className: width < 320 ? "small" : "" });
      canvas.getContext("2d").drawImage(frames[camera], 0, 0);
    });
    const left = `calc(${MARGIN.l}px + (100% - ${MARGIN.l + MARGIN.r}px) * ${at / Math.max(episode.last, 1)})`;
    root.querySelectorAll(".cursor").forEach((cursor) => (cursor.style.left = left));
    $(".step").value = at;
    $(".position").textContent = `${at} / ${episode.last}`;
    const single = episode.plots.filter(({ lines, hasEachStep }) => lines.length === 1 && hasEachStep);
    const values = [...single.map(({ name, lines }) => [name, lines[0]]), ...Object.entries(episode.texts)];
    $(".texts").replaceChildren(...pairs(values.map(([name, entries]) => [name, entries[at]])));
  }

  function tick(mine) {
    if (clock !== mine) return;
    const due = clock.step + Math.floor(((performance.now() - clock.time) / 1000) * episode.fps * $(".speed").value);
    if (due !== step) seek(due);
    if (due >= episode.last) stop();
    else requestAnimationFrame(() => tick(mine));
  }

  function stop() {
    clock = null;
    $(".play").textContent = "Play";
  }

  function toggle() {
    if (clock || !episode) return stop();
    clock = { time: performance.now(), step: step >= episode.last ? 0 : step };
    $(".play").textContent = "Pause";
    tick(clock);
  }

  function nudge(by) {
    stop();
    if (episode) seek(step + by);
  }

  $(".play").onclick = toggle;
  $(".step").oninput = (event) => nudge(event.target.value - step);
  $(".speed").onchange = () => clock && Object.assign(clock, { time: performance.now(), step });
  signal.addEventListener("abort", stop);
  if (isMain) {
    bind(" ", "play", toggle, signal);
    bind(["ArrowLeft", "ArrowRight"], "step", (event) => nudge((event.key === "ArrowLeft" ? -1 : 1) * (event.shiftKey ? 10 : 1)), signal);
  }
  drawPlots();
  await seek(0);
}
