// What the parts of one player share: where it is, what it has in view, what it loops, and the steps that are chosen.
// It emits "move", "view", "loop", "choice", "play" and "values". A moment is {time, step}.

import { clamp } from "./clock.js";
import { Playback } from "./playback.js";
import * as state from "./state.js";

const SETTLE_MILLISECONDS = 250;
state.perEpisode("step", "time", "loop", "zoom");

function pairIn(key) {
  const pair = state.get(key)?.split(":").map(Number);
  return pair?.length === 2 && pair.every(Number.isFinite) && pair[0] < pair[1] ? pair : null;
}

export class Playhead extends EventTarget {
  sources = []; // Each has prepare(moments, isMoving) and isReady(moment).
  loop = null;
  choice = null;
  speed = 1;
  #isWriting = false;
  #settling = null;

  // parts: episode, about, clocks, ask, signal and isMain.
  constructor(parts) {
    super();
    Object.assign(this, parts, { steps: parts.clocks.step, playback: new Playback(this) });
    this.running = Object.values(this.clocks).filter(({ count }) => count);
    const times = this.running.flatMap((clock) => [clock.timeOf(0), clock.timeOf(clock.count)]);
    this.view = this.extent = [Math.min(...times), Math.max(...times)];
    this.last = Math.max(...this.running.map((clock) => clock.timeOf(clock.count - 1)));
    this.finest = this.running.reduce((best, clock) => (clock.period < best.period ? clock : best));
    this.now = this.atStep(0);
  }

  on(names, action) {
    for (const name of names.split(" ")) this.addEventListener(name, action);
  }

  emit(name) {
    this.dispatchEvent(new Event(name));
  }

  // Call once the parts listen. An episode beside the open one follows only its step.
  start() {
    const { signal } = this;
    state.watch(["step", "time"], () => this.#isWriting || this.#followStep(), signal);
    if (this.isMain) state.watch(["zoom", "loop", "speed"], () => this.#isWriting || this.#followView(), signal);
    if (this.isMain) this.#followView();
    else this.emit("view");
    this.#followStep();
  }

  #followView() {
    const [loop, speed] = [pairIn("loop")?.map(Math.round), Number(state.get("speed"))];
    this.loop = loop && loop[0] >= 0 && loop[0] < loop[1] && loop[1] <= this.steps.count ? loop : null;
    this.speed = speed > 0 && speed <= 1000 ? speed : 1;
    this.view = this.#fitted(pairIn("zoom") ?? this.extent);
    this.#changeLoop();
    this.emit("view");
  }

  #followStep() {
    const time = this.isMain ? Number(state.get("time") ?? Number.NaN) : Number.NaN;
    const moment = Number.isFinite(time) ? this.atTime(time) : this.atStep(Number(state.get("step")) || 0);
    const stride = moment.step - this.now.step;
    this.playback.stop();
    clearTimeout(this.#settling);
    this.now = moment;
    // While the open episode plays, the one beside it fetches ahead at the same pace.
    if (!this.isMain && stride > 0 && stride <= 32) {
      const ahead = Array.from({ length: 60 }, (_, at) => this.atStep(moment.step + at * (stride > 2 ? stride : 1)));
      this.prepare(ahead, true);
      this.#settling = setTimeout(() => this.isPlaying || this.prepare([this.now], false), SETTLE_MILLISECONDS);
    } else this.prepare([moment], false);
    this.emit("move");
  }

  #remember(changes) {
    this.#isWriting = true;
    if (this.isMain) state.set(changes);
    this.#isWriting = false;
  }

  atStep(wanted) {
    if (!this.steps.count) return { time: this.extent[0], step: -1 };
    const step = clamp(Math.round(wanted), 0, this.steps.count - 1);
    return { time: this.steps.timeOf(step), step };
  }

  atTime(wanted) {
    const time = clamp(wanted, this.extent[0], this.last);
    return { time, step: this.steps.entryAt(time) };
  }

  // The moment of the entry, on any clock, that is closest to a time.
  near(time) {
    const times = this.running.map((clock) => clock.timeOf(Math.min(clock.nearest(time), clock.count - 1)));
    return this.atTime(times.reduce((best, each) => (Math.abs(each - time) < Math.abs(best - time) ? each : best)));
  }

  // A field's latest entry at a moment, or null if it has none.
  entryOf({ clock, count }, { time, step } = this.now) {
    const entry = clock === "step" ? step : this.clocks[clock].entryAt(time);
    return entry >= 0 && entry < count ? entry : null;
  }

  entriesOf(field, moments) {
    return [...new Set(moments.map((moment) => this.entryOf(field, moment)))].filter((entry) => entry !== null);
  }

  // How old a field's entry is, in words, if the next one is overdue.
  ageOf(field) {
    const [clock, entry] = [this.clocks[field.clock], this.entryOf(field)];
    const isOld = entry !== null && clock.isOld(entry, this.now.time);
    return isOld ? `${this.written(this.now.time - clock.timeOf(entry))} old` : "";
  }

  written(time) {
    return this.about.isSeconds ? `${time.toFixed(this.finest.period < 0.002 ? 6 : 3)} s` : `step ${Math.floor(time)}`;
  }

  prepare(moments, isMoving) {
    for (const source of this.sources) source.prepare(moments, isMoving);
  }

  show(moment) {
    const { time, step } = moment;
    this.now = moment;
    const isBetween =
      !this.isPlaying && this.running.some((clock) => clock !== this.steps) && time !== this.steps.timeOf(step);
    this.#remember({ step: step > 0 ? step : null, time: isBetween ? time : null });
    const [from, to] = this.view;
    if (time < from || time > to) this.zoom([time - (to - from) / 10, time + (to - from) * 0.9]);
    this.emit("move");
  }

  seek(moment) {
    this.playback.stop();
    this.prepare([moment], false);
    this.show(moment);
  }

  get isPlaying() {
    return this.playback.isOn;
  }

  pause() {
    if (this.isPlaying) this.seek(this.running.length > 1 || this.now.step < 0 ? this.now : this.atStep(this.now.step));
  }

  toggle() {
    if (this.isPlaying) this.pause();
    else this.playback.start();
  }

  #fitted([from, to]) {
    const [first, last] = this.extent;
    const width = Math.max(to - from, 3 * this.finest.period);
    if (width >= (last - first) * 0.9999) return this.extent;
    const start = clamp((from + to - width) / 2, first, last - width);
    return [start, start + width];
  }

  zoom(view) {
    this.view = this.#fitted(view);
    this.#remember({ zoom: this.view === this.extent ? null : this.view.map((time) => +time.toFixed(6)).join(":") });
    this.emit("view");
  }

  zoomBy(factor, around = clamp(this.now.time, ...this.view)) {
    const width = this.view[1] - this.view[0];
    const allowed = Math.max(factor, (3 * this.finest.period) / width);
    this.zoom(this.view.map((time) => around + (time - around) * allowed));
  }

  #changeLoop() {
    if (this.isPlaying) this.playback.start();
    this.emit("loop");
  }

  setLoop(steps) {
    this.loop = steps;
    this.#remember({ loop: steps?.join(":") ?? null });
    this.#changeLoop();
  }

  setSpeed(speed) {
    this.speed = speed;
    this.#remember({ speed: speed === 1 ? null : speed });
    this.#changeLoop();
  }

  // The choice is kept out of the URL. It must not outlive the numbering of the steps in which it was made.
  choose(steps) {
    this.choice = steps;
    this.emit("choice");
  }
}
