// One episode: its cameras in step with its plots, or its group of rollouts side by side.

import { $, MARGIN, ask, element, literal, plot, written } from "./parts.js";

let id = null;
let episode = null;
let step = 0;
let clock = null; // while playing: when, and at which step, it began
let isDrawing = false;

export const current = () => id;
const frameUrl = (id, field, entry) => `/api/frame?${new URLSearchParams({ id, field, entry })}`;
const pairs = (entries) =>
  entries.map(([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, written(value))));

export async function open(wanted) {
  id = wanted;
  stop();
  const found = await ask("episode", { id });
  if (id !== wanted) return;
  const { id: _, good, ...about } = found.about;
  episode = { ...found, id, last: Math.max(found.length - 1, 0, ...found.cameras.map((camera) => camera.count - 1)) };
  $("#episode").hidden = false;
  $("h2").textContent = `Episode ${id}`;
  $("#marks").replaceChildren(...markButtons(id, good));
  $("#about").replaceChildren(...pairs(Object.entries(about)));
  drawGroup(found.rollouts);
  $("#rollouts").hidden = !found.rollouts.length;
  $("#episode").insertBefore(...(found.cameras.length ? [$("#player"), $("#rollouts")] : [$("#rollouts"), $("#player")]));
  $("#player").hidden = !found.length && !found.cameras.length;
  $("#stage").className = found.cameras.length ? "" : "blind";
  $("#cameras").replaceChildren(
    ...found.cameras.map(({ name }) => element("figure", {}, element("canvas"), element("figcaption", {}, name))),
  );
  $("#step").max = episode.last;
  drawPlots();
  seek(0);
}

function drawPlots() {
  document.querySelectorAll(".chart").forEach(Plotly.purge);
  $("#plots").replaceChildren();
  for (const { name, labels, steps, lines } of episode.plots) {
    const chart = element("div", { className: "chart", style: "height: 100%" });
    const holder = element("div", { className: "plot" }, chart, element("div", { className: "cursor" }));
    const onclick = ({ clientX }) => {
      const { left, width } = holder.getBoundingClientRect();
      stop();
      seek(((clientX - left - MARGIN.l) / (width - MARGIN.l - MARGIN.r)) * episode.last);
    };
    holder.addEventListener("pointerdown", onclick, true);
    $("#plots").append(holder);
    const line = { width: 1.1, shape: lines.length === 1 ? "hv" : "linear" };
    const traces = lines.map((values, at) => {
      const y = values.map((value) => (value === null ? null : Number(value))); // A missing entry leaves a gap.
      const mode = y.includes(null) ? "lines+markers" : "lines"; // A value between two gaps has no line.
      return { x: steps, y, name: literal(labels[at]), mode, line, marker: { size: 2 } };
    });
    plot(chart, name, traces, { range: [0, Math.max(episode.last, 1)] });
  }
}

const turn = (kind) => ([role, text]) =>
  element("div", { className: `turn ${kind}` }, element("span", { className: "role" }, role), text);

// The turns that all rollouts begin with are shown once, above them.
function drawGroup(all) {
  const isShared = (at) =>
    all.length > 1 && all.every(({ turns }) => at < turns.length - 1 && String(turns[at]) === String(all[0].turns[at]));
  let shared = 0;
  while (isShared(shared)) shared++;
  const prompt = shared ? all[0].turns.slice(0, shared).map(turn("shared")) : [];
  $("#rollouts").replaceChildren(...prompt, ...all.map((each) => rollout(each, each.turns.slice(shared), all)));
}

function rollout({ id: own, length, total_reward: score, good, pictures }, turns, all) {
  const scores = all.map((each) => each.total_reward).filter((each) => typeof each === "number");
  const lead = typeof score === "number" ? score * scores.length - scores.reduce((sum, each) => sum + each, 0) : 0;
  const standing = Math.abs(lead) < 1e-9 ? "" : lead > 0 ? "good" : "bad";
  const scored = element("b", { className: `score ${standing}` }, score === null ? "no score" : written(score));
  const marks = element("span", { className: "marks" }, ...markButtons(own, good));
  const images = pictures.flatMap(({ name, count }) =>
    Array.from({ length: Math.min(count, 16) }, (_, at) => element("img", { src: frameUrl(own, name, at), alt: name })),
  );
  const said = turns.map((each, at) => turn(at === turns.length - 1 ? "last" : "")(each));
  const bar = element("div", { className: "bar" }, element("span", {}, `#${own} · `, scored), marks);
  const rest = said.length ? said : [element("div", { className: "role" }, `${length} steps, no text`)];
  return element("article", { className: "rollout", ariaCurrent: own === id }, bar, ...images, ...rest);
}

function markButtons(own, good) {
  return [true, false].map((value) => {
    const button = element("button", { className: value ? "good" : "bad", ariaPressed: good === value }, value ? "Good" : "Bad");
    button.dataset.id = own;
    button.onclick = () => mark(own, button.ariaPressed === "true" ? null : value);
    return button;
  });
}

export async function mark(own, good) {
  if (own === null) return;
  await ask("mark", {}, { id: own, good });
  for (const button of document.querySelectorAll(`button[data-id="${own}"]`)) {
    button.ariaPressed = good === (button.className === "good");
  }
  dispatchEvent(new Event("marked"));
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
    const reply = await fetch(frameUrl(shown.id, name, entry));
    if (reply.status === 204) return null; // The frame is missing.
    if (!reply.ok) throw new Error((await reply.json()).error);
    return createImageBitmap(await reply.blob());
  });
  const frames = await Promise.all(fetched).finally(() => (isDrawing = false));
  if (shown === episode) draw(frames, at);
  if (shown !== episode || at !== step) await seek(step);
}

function draw(frames, at) {
  document.querySelectorAll("#cameras canvas").forEach((canvas, camera) => {
    canvas.nextSibling.textContent = episode.cameras[camera].name + (frames[camera] ? "" : " (missing)");
    if (!frames[camera]) return canvas.getContext("2d").clearRect(0, 0, canvas.width, canvas.height);
    const { width, height } = frames[camera];
    Object.assign(canvas, { width, height, className: width < 320 ? "small" : "" });
    canvas.getContext("2d").drawImage(frames[camera], 0, 0);
  });
  const left = `calc(${MARGIN.l}px + (100% - ${MARGIN.l + MARGIN.r}px) * ${at / Math.max(episode.last, 1)})`;
  document.querySelectorAll(".cursor").forEach((cursor) => (cursor.style.left = left));
  $("#step").value = at;
  $("#position").textContent = `${at} / ${episode.last}`;
  const single = episode.plots.filter(({ lines, hasEachStep }) => lines.length === 1 && hasEachStep);
  const values = [...single.map(({ name, lines }) => [name, lines[0]]), ...Object.entries(episode.texts)];
  $("#texts").replaceChildren(...pairs(values.map(([name, entries]) => [name, entries[at]])));
}

function tick(mine) {
  if (clock !== mine) return;
  const due = clock.step + Math.floor(((performance.now() - clock.time) / 1000) * episode.fps * $("#speed").value);
  if (due !== step) seek(due);
  if (due >= episode.last) stop();
  else requestAnimationFrame(() => tick(mine));
}

function stop() {
  clock = null;
  $("#play").textContent = "Play";
}

export function toggle() {
  if (clock || !episode) return stop();
  clock = { time: performance.now(), step: step >= episode.last ? 0 : step };
  $("#play").textContent = "Pause";
  tick(clock);
}

export function nudge(by) {
  stop();
  if (episode) seek(step + by);
}

$("#play").onclick = toggle;
$("#step").oninput = (event) => nudge(event.target.value - step);
$("#speed").onchange = () => clock && Object.assign(clock, { time: performance.now(), step });
