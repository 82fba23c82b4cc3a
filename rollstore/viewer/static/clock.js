// When the entries of an axis were taken: evenly at a rate, or at times of their own.

// How many of the sorted values are at most `value`.
function rank(sorted, value) {
  let [low, high] = [0, sorted.length];
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (sorted[middle] <= value) low = middle + 1;
    else high = middle;
  }
  return low;
}

export const clamp = (value, low, high) => Math.max(Math.min(value, high), low);

export class Clock {
  // about: count, rate, the usual period, and the longest wait that is no gap.
  constructor(about, times) {
    Object.assign(this, about, { times });
    const gaps = [];
    for (let entry = 1; entry < times?.length; entry++) {
      if (this.isOld(entry - 1, times[entry])) gaps.push(entry);
    }
    this.gaps = Uint32Array.from(gaps); // the entries that come after a gap
  }

  // The entry after the last one stands for the end.
  timeOf(entry) {
    if (!this.times) return entry / this.rate;
    return entry < this.count ? this.times[entry] : this.times[this.count - 1] + this.period;
  }

  // The latest entry at a time, and -1 before the first. Times that differ only by rounding count as equal.
  entryAt(time) {
    const late = time + this.period / 1000;
    return this.times ? rank(this.times, late) - 1 : clamp(Math.floor(late * this.rate), -1, this.count - 1);
  }

  // The entry, or the end, that is closest to a time.
  nearest(time) {
    const entry = Math.max(this.entryAt(time), 0);
    return time - this.timeOf(entry) > this.timeOf(entry + 1) - time ? entry + 1 : entry;
  }

  isOld(entry, time) {
    return time - this.timeOf(entry) > this.longest;
  }

  gapsBetween(start, stop) {
    return this.gaps.subarray(rank(this.gaps, start), rank(this.gaps, stop));
  }

  // The first `count` entries that a view shows, cut into stretches: single entries, or else those of each pixel.
  edges([from, to], pixels, count = this.count) {
    const [start, stop] = [Math.max(this.entryAt(from), 0), Math.min(this.entryAt(to) + 2, count)];
    if (stop <= start) return [];
    if (stop - start <= 2 * pixels) return Array.from({ length: stop - start + 1 }, (_, at) => start + at);
    const inner = Array.from({ length: pixels + 1 }, (_, at) => this.entryAt(from + ((to - from) * at) / pixels) + 1);
    return [...new Set([start, ...inner.map((entry) => clamp(entry, start, stop)), stop])];
  }
}
