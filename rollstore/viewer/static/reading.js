// An episode's group of rollouts, side by side.

import { ask } from "./api.js";
import { markButtons } from "./marks.js";
import { pane } from "./panes.js";
import { element, written } from "./parts.js";

const frameUrl = (id, field, entry) => `/api/frame?${new URLSearchParams({ id, field, entry })}`;

export async function mount(root, { id }, { signal }) {
  const all = await ask("rollouts", { id }, null, signal);
  if (all.length) root.append(pane("group", "Group", element("div", { className: "rollouts" }, ...group(all, id))));
}

const turn = (kind) => ([role, text]) =>
  element("div", { className: `turn ${kind}` }, element("span", { className: "role" }, role), text);

// The turns that all rollouts begin with are shown once, above them.
function group(all, id) {
  const isShared = (at) =>
    all.length > 1 && all.every(({ turns }) => at < turns.length - 1 && String(turns[at]) === String(all[0].turns[at]));
  let shared = 0;
  while (isShared(shared)) shared++;
  const prompt = shared ? all[0].turns.slice(0, shared).map(turn("shared")) : [];
  return [...prompt, ...all.map((each) => rollout(each, each.turns.slice(shared), all, id))];
}

function rollout({ id: own, length, total_reward: score, good, pictures }, turns, all, id) {
  const scores = all.map((each) => each.total_reward).filter((each) => typeof each === "number");
  const lead = typeof score === "number" ? score * scores.length - scores.reduce((sum, each) => sum + each, 0) : 0;
  const standing = Math.abs(lead) < 1e-9 ? "" : lead > 0 ? "good" : "bad";
  const scored = element("b", { className: `score ${standing}` }, score === null ? "no score" : written(score));
  const marks = markButtons(own, good);
  const images = pictures.flatMap(({ name, count }) =>
    Array.from({ length: Math.min(count, 16) }, (_, at) => element("img", { src: frameUrl(own, name, at), alt: name })),
  );
  const said = turns.map((each, at) => turn(at === turns.length - 1 ? "last" : "")(each));
  const bar = element("div", { className: "bar" }, element("span", {}, `#${own} · `, scored), marks);
  const rest = said.length ? said : [element("div", { className: "role" }, `${length} steps, no text`)];
  return element("article", { className: "rollout", ariaCurrent: own === id }, bar, ...images, ...rest);
}
