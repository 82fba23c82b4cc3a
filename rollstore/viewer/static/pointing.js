// What the pointer does along time, on the timeline and on each plot.

import { share } from "./chart.js";
import { clamp } from "./clock.js";
import { element } from "./parts.js";

// A drag scrubs. With shift, or from an element of the class "chooser", it chooses steps.
// The wheel zooms with ctrl, or always if `takesWheel`, and moves the view when it turns sideways.
export function pointing(player, track, takesWheel) {
  const timeAt = ({ clientX }) => {
    const { left, right } = track.getBoundingClientRect();
    const [from, to] = player.view;
    return from + clamp(share(clientX, left, right), 0, 1) * (to - from);
  };
  const boundary = (event) => Math.min(player.steps.nearest(timeAt(event)), player.episode.length);

  track.onpointerdown = (down) => {
    if (down.button) return;
    const anchor = down.shiftKey || down.target.closest(".chooser") ? boundary(down) : null;
    const scrub = (event) => {
      const moment = player.near(timeAt(event));
      player.seek(moment.time < player.view[0] || moment.time > player.view[1] ? player.atTime(timeAt(event)) : moment);
    };
    const choose = (event) => {
      const other = boundary(event);
      player.choose(other === anchor ? null : [Math.min(anchor, other), Math.max(anchor, other)]);
    };
    track.setPointerCapture(down.pointerId);
    track.onpointermove = anchor === null ? scrub : choose;
    track.onpointermove(down);
    const { start, stop } = down.target.closest(".span.label")?.dataset ?? {};
    if (start && anchor === null) player.choose([Number(start), Math.min(Number(stop), player.episode.length)]);
  };
  track.onlostpointercapture = () => {
    track.onpointermove = null;
  };
  track.ondblclick = () => player.zoom(player.extent);

  function turn(event) {
    const [from, to] = player.view;
    const pixels = event.deltaMode ? 16 : 1;
    const isSideways = event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY);
    if (!isSideways && !takesWheel && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const shift = (((event.deltaX || event.deltaY) * pixels) / track.clientWidth) * (to - from);
    if (isSideways) player.zoom([from + shift, to + shift]);
    else player.zoomBy(Math.exp((event.deltaY * pixels) / 300), timeAt(event));
  }
  track.addEventListener("wheel", turn, { passive: false });
  track.append(...overlays(player));
}

// Lays an element over a time, or over the times from one to another, of the view.
export function placed(player, made, from, to) {
  const [left, right] = [from, to ?? from].map((time) => clamp(share(time, ...player.view), -0.01, 1.01) * 100);
  made.style.left = `${left}%`;
  if (to !== undefined) made.style.width = `${right - left}%`;
  return made;
}

function overlays(player) {
  const [loop, choice, cursor] = ["loop", "choice", "cursor"].map((className) => element("div", { className }));
  player.on("view loop choice", () => {
    for (const [made, steps] of [
      [loop, player.loop],
      [choice, player.choice],
    ]) {
      made.hidden = !steps;
      if (steps) placed(player, made, ...steps.map((step) => player.steps.timeOf(step)));
    }
  });
  // The cursor is a layer of its own that only moves, so that nothing under it is painted again.
  player.on("view move", () => {
    cursor.style.transform = `translateX(${clamp(share(player.now.time, ...player.view), -1, 2) * 100}cqw)`;
  });
  return [loop, choice, cursor];
}
