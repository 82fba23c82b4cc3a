// Cameras and depth. Files are fetched in runs, and the browser decodes the next few on threads of its own.

import { Feed } from "./feeds.js";
import { pane } from "./panes.js";
import { element, setText } from "./parts.js";

const RUN = 24; // a multiple of the distance between key frames in recorded video
const DECODED = 8;
const LEAST_HEIGHT = 40;

// A reply is a count, where each file ends, and then the files. That of a missing frame is empty.
function unpack(buffer) {
  const ends = new Uint32Array(buffer, 4, new Uint32Array(buffer, 0, 1)[0]);
  const whole = new Blob([new Uint8Array(buffer, 4 + ends.byteLength)]);
  return Array.from(ends, (end, at) => whole.slice(ends[at - 1] ?? 0, end));
}

const decoded = (files) => Promise.all(files.map((file) => (file.size ? createImageBitmap(file) : null)));

class Camera {
  #ahead = [];
  #painted = {};

  constructor(player, field) {
    Object.assign(this, { player, field, canvas: element("canvas"), status: element("span", { className: "status" }) });
    const caption = element("figcaption", {}, field.name, this.status);
    this.figure = element("figure", {}, this.canvas, caption, ...(field.depth ? [scale(field.depth)] : []));
    const fetched = async (entries, exact) => {
      const { low, high } = field.depth ?? {};
      return unpack(await player.ask("frames", { field: field.name, exact, low, high }, { entries }));
    };
    const pictures = { arrived: () => this.paint(), dropped: (bitmap) => bitmap?.close() };
    const files = { run: RUN, most: 4 * RUN, arrived: () => this.#decodeAhead() };
    const decode = (entries) => decoded(entries.map((entry) => this.files.get(entry)));
    this.files = new Feed(player, { ...files, load: (entries) => fetched(entries, false) });
    this.moving = new Feed(player, { ...pictures, run: 2, most: DECODED + 2, load: decode });
    this.still = new Feed(player, {
      ...pictures,
      run: 1,
      most: 3,
      load: (entries) => fetched(entries, true).then(decoded),
    });
    player.on("move", () => this.paint());
  }

  prepare(moments, isMoving) {
    const entries = this.player.entriesOf(this.field, moments);
    this.#ahead = isMoving ? entries : [];
    this.still.want(isMoving ? [] : entries);
    this.files.want(this.#ahead);
    this.#decodeAhead();
  }

  #decodeAhead() {
    this.moving.want(this.#ahead.slice(0, DECODED).filter((entry) => this.files.get(entry)));
  }

  isReady(moment) {
    return this.player.entriesOf(this.field, [moment]).every((entry) => this.moving.get(entry) !== undefined);
  }

  // Until its frame is there, a camera is dimmed and says which one it still shows.
  paint() {
    const { canvas, field, player } = this;
    const entry = player.entryOf(field);
    const feed = this.still.get(entry) === undefined ? this.moving : this.still;
    const bitmap = entry === null ? null : feed.get(entry);
    if (bitmap !== undefined && (bitmap !== this.#painted.bitmap || entry !== this.#painted.entry)) {
      const { width, height } = bitmap ?? canvas;
      if (width !== canvas.width || height !== canvas.height) Object.assign(canvas, { width, height });
      canvas.classList.toggle("small", width < 320);
      canvas.getContext("2d").clearRect(0, 0, width, height);
      if (bitmap) canvas.getContext("2d").drawImage(bitmap, 0, 0);
      this.#painted = { bitmap, entry };
    }
    const painted = this.#painted;
    const isStale = entry !== painted.entry;
    const loading = painted.bitmap ? `loading; this is frame ${painted.entry}` : "loading";
    const lack = entry === null ? "no frame" : "missing";
    const status = isStale ? loading : painted.bitmap ? player.ageOf(field) : lack;
    this.figure.classList.toggle("stale", isStale);
    setText(this.status, status && ` (${status})`);
  }
}

function scale({ low, high, colours }) {
  const ramp = element("span", { className: "ramp" });
  ramp.style.background = `linear-gradient(to right, ${colours.map((colour) => `rgb(${colour})`)})`;
  const short = (value) => (Number.isInteger(value) ? value : Number(value.toPrecision(4)));
  const invalid = element("span", { className: "invalid" }, "0 or not finite");
  return element("div", { className: "scale faint" }, `≤ ${short(low)}`, ramp, `≥ ${short(high)}`, invalid);
}

export function cameras(player, fields) {
  const all = fields.map((field) => new Camera(player, field));
  player.sources.push(...all);
  const grid = element("div", { className: "cameras" }, ...all.map(({ figure }) => figure));
  const aspect = Math.min(...fields.map((field) => field.aspect));
  const caption = fields.some(({ depth }) => depth) ? 42 : 24;
  // The cameras lie in as many columns as make them largest. The style sheet says how high they may be in all.
  function arrange() {
    const [width, room] = [grid.clientWidth, Number.parseFloat(getComputedStyle(grid).maxHeight)];
    const ways = all.map((_, at) => {
      const [columns, rows] = [at + 1, Math.ceil(all.length / (at + 1))];
      return { columns, rows, height: Math.min(width / columns / aspect, room / rows - caption) };
    });
    const { columns, rows, height } = ways.reduce((best, way) => (way.height > best.height ? way : best));
    grid.style.setProperty("--columns", columns);
    grid.style.height = `${rows * (width / columns / aspect + caption)}px`;
    grid.style.minHeight = height < LEAST_HEIGHT ? `${rows * (LEAST_HEIGHT + caption)}px` : "";
  }
  const observer = new ResizeObserver(() => requestAnimationFrame(arrange));
  observer.observe(grid);
  player.signal.addEventListener("abort", () => observer.disconnect());
  return pane("cameras", all.length > 1 ? "Cameras" : "Camera", grid);
}
