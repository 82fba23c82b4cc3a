// The player's buttons and keys.

import { notice } from "./api.js";
import { clamp } from "./clock.js";
import { bind } from "./keys.js";
import { element, setText } from "./parts.js";

const SPEEDS = [0.1, 0.25, 0.5, 1, 2, 4, 16];

// After a click with the mouse the button gives up the focus, so that space still plays.
export function button(text, title, action, className = "") {
  const made = element("button", { type: "button", title, className }, text);
  if (title) made.ariaLabel = title;
  made.onclick = (event) => {
    if (event.detail) made.blur();
    action(event);
  };
  return made;
}

async function jump(player, forward) {
  player.pause();
  const { now } = player;
  const fields = player.about.fields.filter(({ isReward }) => isReward);
  const asked = fields.map(({ name }) => player.ask("reward", { field: name, step: now.step, forward }));
  const steps = (await Promise.all(asked)).filter((step) => step !== null);
  if (now !== player.now) return;
  if (steps.length) player.seek(player.atStep(forward ? Math.min(...steps) : Math.max(...steps)));
  else notice(`There is no reward ${forward ? "after" : "before"} step ${now.step}.`);
}

function nudgeFinest(player, by) {
  const { finest, steps, now } = player;
  if (finest === steps) return player.seek(player.atStep(now.step + by));
  let entry = finest.entryAt(now.time);
  while (finest.timeOf(entry) * by <= now.time * by && entry + by >= -1 && entry < finest.count) entry += by;
  player.seek(player.atTime(finest.timeOf(clamp(entry + (entry < 0 ? by : 0), 0, finest.count - 1))));
}

function bindKeys(player, toggleLoop, hasReward) {
  const key = (keys, label, action) => bind(keys, label, action, player.signal);
  const nudge = (by) =>
    player.steps.count ? player.seek(player.atStep(player.now.step + by)) : nudgeFinest(player, Math.sign(by));
  key(" ", "play", () => player.toggle());
  key(["ArrowLeft", "ArrowRight"], "step", (event) =>
    nudge((event.key === "ArrowLeft" ? -1 : 1) * (event.shiftKey ? 10 : 1)),
  );
  key(["Home", "End"], null, (event) => player.seek(player.atStep(event.key === "Home" ? 0 : Infinity)));
  if (player.running.length > 1)
    key([",", "."], "finest entry", (event) => nudgeFinest(player, event.key === "," ? -1 : 1));
  if (hasReward) key(["p", "n"], "reward", (event) => jump(player, event.key === "n"));
  key(["-", "+"], "zoom", (event) => player.zoomBy(event.key === "+" ? 0.5 : 2));
  key("=", null, () => player.zoomBy(0.5));
  if (player.steps.count) key("l", "loop", toggleLoop);
}

export function transport(player) {
  const hasReward = player.about.fields.some(({ isReward }) => isReward);
  const isLooped = () => player.loop && (!player.choice || String(player.choice) === String(player.loop));
  const toggleLoop = () => player.setLoop(isLooped() ? null : (player.choice ?? [0, player.steps.count]));
  const play = button("Play", "", () => player.toggle(), "play");
  const loop = button("Loop", "", toggleLoop);
  const [position, time] = ["position", "time faint"].map((className) => element("span", { className }));
  const speed = element("select", { ariaLabel: "Speed" });
  speed.onchange = () => {
    player.setSpeed(Number(speed.value));
    speed.blur();
  };
  loop.hidden = position.hidden = !player.steps.count;
  time.hidden = !player.about.isSeconds;
  position.style.width = `${2 * String(player.steps.count).length + 2}ch`;
  time.style.width = `${player.written(player.last).length}ch`;

  player.on("move", () => {
    setText(position, `${player.now.step < 0 ? "–" : player.now.step} / ${player.steps.count - 1}`);
    setText(time, player.written(player.now.time));
  });
  player.on("play", () => {
    setText(play, player.isPlaying ? "Pause" : "Play");
    play.ariaBusy = player.playback.isWaiting;
  });
  player.on("view loop", () => {
    const speeds = [...new Set([...SPEEDS, player.speed])];
    speed.replaceChildren(...speeds.map((each) => new Option(`${each}×`, each, false, each === player.speed)));
    loop.ariaPressed = Boolean(player.loop);
    setText(loop, player.loop ? `Loop ${player.loop.join(":")}` : "Loop");
  });
  if (player.isMain) bindKeys(player, toggleLoop, hasReward);

  const group = (...children) => element("span", { className: "buttons" }, ...children);
  const rewards = group(
    button("‹", "Previous reward", () => jump(player, false)),
    button("reward ›", "Next reward", () => jump(player, true)),
  );
  const zoom = group(
    button("−", "Zoom out", () => player.zoomBy(2)),
    button("+", "Zoom in", () => player.zoomBy(0.5)),
    button("Fit", "Zoom to fit", () => player.zoom(player.extent)),
  );
  rewards.hidden = !hasReward;
  return element("div", { className: "bar transport" }, play, speed, position, time, loop, rewards, zoom);
}
