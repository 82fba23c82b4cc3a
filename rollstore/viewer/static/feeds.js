// Getting one episode's entries from the server before they are due, and keeping only a few.

import { ask, NO_ANSWER, report } from "./api.js";

const RETRY_MILLISECONDS = 2000;
const CHANGED = 409;

// Asks about one episode as the page shows it. If it has changed meanwhile, the page is told to show it anew.
export const asker = ({ id, stamp }, signal) =>
  async function about(route, parameters, body) {
    try {
      return await ask(route, { id, stamp, ...parameters }, body, signal);
    } catch (error) {
      if (error.status === CHANGED) dispatchEvent(new Event("edited"));
      throw error;
    }
  };

export const hasChanged = (error) => error.status === CHANGED;

// The result starts `work`, or has it done once more if it is under way. So requests never pile up behind a drag.
export function latest(work, signal, failed) {
  let [isBusy, isDue] = [false, false];
  return async function start() {
    isDue = true;
    if (isBusy) return;
    isBusy = true;
    try {
      while (isDue && !signal.aborted) {
        isDue = false;
        await work();
      }
    } catch (error) {
      if (signal.aborted) return;
      if (error.message === NO_ANSWER) setTimeout(start, RETRY_MILLISECONDS);
      if (!hasChanged(error)) report(error.message);
      failed?.();
    } finally {
      isBusy = false;
    }
  };
}

// `load` gives the values of up to `run` entries. Beyond `most`, the oldest that are not wanted are dropped.
export class Feed {
  #kept = new Map();
  #wanted = [];

  constructor(player, { load, run, most, arrived, dropped }) {
    Object.assign(this, { load, run, most, arrived, dropped });
    this.fill = latest(
      () => this.#next(player.signal),
      player.signal,
      () => player.pause(),
    );
    player.signal.addEventListener("abort", () => this.clear());
  }

  get(entry) {
    return this.#kept.get(entry);
  }

  // entries: in the order in which they are due.
  want(entries) {
    this.#wanted = entries;
    this.fill();
  }

  clear() {
    for (const value of this.#kept.values()) this.dropped?.(value);
    this.#kept = new Map();
  }

  async #next(signal) {
    const kept = this.#kept;
    const lacking = this.#wanted.filter((entry) => !kept.has(entry));
    // A short run waits for more entries, unless it is due soon.
    const isSoon = this.#wanted.indexOf(lacking[0]) <= this.#wanted.length / 2;
    if (!lacking.length || (lacking.length < this.run && !isSoon)) return;
    // If playing waits for the first of them, half a run gets it going sooner.
    const entries = lacking.slice(0, lacking[0] === this.#wanted[0] ? Math.ceil(this.run / 2) : this.run);
    const values = await this.load(entries);
    for (const [at, value] of values.entries()) {
      if (kept === this.#kept) kept.set(entries[at], value);
      else this.dropped?.(value);
    }
    for (const [entry, value] of this.#kept) {
      if (this.#kept.size <= this.most || this.#wanted.includes(entry)) continue;
      this.dropped?.(value);
      this.#kept.delete(entry);
    }
    if (!signal.aborted) this.arrived();
    this.fill();
  }
}

// The exact values and the texts of every field that goes by one clock.
export class Values {
  constructor(player, clock, fields) {
    Object.assign(this, { player, axis: { clock, count: player.clocks[clock].count } });
    this.firsts = Object.fromEntries(fields.map(({ name }) => [name, 0]));
    const load = (entries) => player.ask("values", { letters: 2000 }, { entries, firsts: this.firsts });
    this.feed = new Feed(player, { load, run: 32, most: 256, arrived: () => player.emit("values") });
  }

  prepare(moments, isMoving) {
    const entries = this.player.entriesOf(this.axis, moments);
    const around = Array.from({ length: 21 }, (_, at) => entries[0] + (at % 2 ? (at + 1) / 2 : -at / 2));
    this.feed.want(isMoving ? entries : around.filter((entry) => entry >= 0 && entry < this.axis.count));
  }

  isReady(moment) {
    return this.player.entriesOf(this.axis, [moment]).every((entry) => this.feed.get(entry));
  }

  // A field's value now, or else a word for why there is none.
  of(field) {
    const entry = this.player.entryOf(field);
    if (entry === null) return "none";
    const row = this.feed.get(entry);
    return row ? (row[field.name] ?? "missing") : "…";
  }

  showFrom(field, first) {
    if (this.firsts[field.name] === first) return;
    this.firsts = { ...this.firsts, [field.name]: first };
    this.feed.clear();
    this.feed.fill();
  }
}
