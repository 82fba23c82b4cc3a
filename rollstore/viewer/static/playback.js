// Playing. Time moves in even beats, so it is known ahead which entries will be shown. A beat is shown only once all
// of its frames and values are there, so nothing ever appears under another step. A slow source slows the playing.

const AHEAD_SECONDS = 2;
const LATE_SECONDS = 0.1; // A beat that is later than this is skipped.
const LONGEST_SECONDS = 0.25; // After a longer wait, as in a hidden tab, it goes on where it was.

export class Playback {
  #request = null;
  isWaiting = false;

  constructor(player) {
    this.player = player;
  }

  get isOn() {
    return this.#request !== null;
  }

  start() {
    const { player } = this;
    const beats = player.speed > 1 ? 30 : 60; // in a second
    const pace = (player.speed * (player.about.isSeconds ? 1 : player.about.stepsPerSecond)) / beats;
    const [from, to] = player.loop?.map((step) => player.steps.timeOf(step)) ?? [player.extent[0], player.last];
    const origin = player.now.time >= from && player.now.time < to ? player.now.time : from;
    const { loop } = player;
    const momentOf = (beat) => {
      const time = origin + beat * pace;
      if (!loop)
        return time >= to && to === player.atStep(Infinity).time ? player.atStep(Infinity) : player.atTime(time);
      const moment = player.atTime(from + ((time - from) % (to - from) || 0));
      return moment.step >= loop[0] && moment.step < loop[1] ? moment : player.atStep(loop[0]);
    };
    let [shown, due, before, planned, told] = [-1, 0, null, null, null];

    const tick = (now) => {
      if (player.signal.aborted) return;
      this.#request = requestAnimationFrame(tick);
      due += Math.min((now - (before ?? now)) / 1000, LONGEST_SECONDS) * beats;
      before = now;
      const old = shown;
      // A short delay is made up by moving on a thirtieth of a second in each picture, so it costs no frame.
      const furthest = Math.min(due, Math.max(shown + beats / 30, due - beats * LATE_SECONDS));
      while (shown + 1 <= furthest && player.sources.every((source) => source.isReady(momentOf(shown + 1)))) shown++;
      this.#wait(shown + 1 <= due && shown === old);
      due = shown < 0 ? 0 : Math.min(due, shown + 1 + beats * LATE_SECONDS);
      const moment = momentOf(Math.max(shown, 0));
      // Most beats change no entry, and then the cursor alone is not worth a new picture of the page.
      const entries = [moment.step, ...player.running.map((clock) => clock.entryAt(moment.time))].join();
      if (shown > old && (entries !== told?.entries || shown >= told.beat + 4)) {
        told = { entries, beat: shown };
        player.show(moment);
      }
      if (!loop && shown >= 0 && moment.time >= to) return player.seek(moment);
      if (planned !== null && shown < planned + 2 && !this.isWaiting) return;
      planned = shown;
      player.prepare(
        Array.from({ length: AHEAD_SECONDS * beats }, (_, at) => momentOf(Math.max(shown, 0) + at)),
        true,
      );
    };
    cancelAnimationFrame(this.#request);
    this.#request = requestAnimationFrame(tick);
    player.emit("play");
  }

  stop() {
    if (!this.isOn) return;
    cancelAnimationFrame(this.#request);
    [this.#request, this.isWaiting] = [null, false];
    this.player.emit("play");
  }

  #wait(isWaiting) {
    if (isWaiting === this.isWaiting) return;
    this.isWaiting = isWaiting;
    this.player.emit("play");
  }
}
