// When the entries of an axis were taken: evenly at a rate, or at times of their own.

const GAP_PERIODS = 1.75; // One lost entry makes a gap, and jitter does not.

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
  constructor(count, rate, times) {
    Object.assign(this, { count, rate, times, period: times ? usualPeriod(times) : 1 / rate });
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
    return time - this.timeOf(entry) > GAP_PERIODS * this.period;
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

function usualPeriod(times) {
  const stride = Math.ceil(times.length / 2000);
  const periods = [];
  for (let entry = 1; entry < times.length; entry += stride) periods.push(times[entry] - times[entry - 1]);
  const sorted = Float64Array.from(periods.filter((period) => period > 0)).sort();
  return sorted[(sorted.length - 1) >> 1] ?? ((times.at(-1) - times[0]) / times.length || 0.1);
}
