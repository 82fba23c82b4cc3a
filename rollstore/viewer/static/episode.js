// The frame around an open episode: its title, marks and attributes, and then its parts.

import { ask } from "./api.js";
import { markButtons } from "./marks.js";
import { element, written } from "./parts.js";
import * as player from "./player.js";
import * as reading from "./reading.js";
import * as state from "./state.js";

// Shows the episode that a key of the state names.
export function frame(key) {
  const isMain = key === "episode";
  const [header, about, parts] = [element("header"), element("dl"), element("div", { className: "parts" })];
  const root = element("article", { className: isMain ? "episode" : "episode beside" }, header, about, parts);
  let [asking, mounted, stamp] = [null, null, null];

  async function refresh() {
    asking?.abort();
    asking = new AbortController();
    root.hidden = state.get(key) === null;
    if (root.hidden) return;
    const episode = await ask("episode", { id: state.get(key) }, null, asking.signal);
    const { id, good, ...rest } = episode.about;
    header.replaceChildren(element("h2", {}, `Episode ${id}`), markButtons(id, good));
    const pair = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, written(value)));
    about.replaceChildren(...Object.entries(rest).map(pair));
    if (stamp === episode.stamp) return;
    mounted?.abort();
    [mounted, stamp] = [new AbortController(), episode.stamp];
    parts.replaceChildren();
    for (const part of [player, reading]) {
      part.mount(parts.appendChild(element("div", { className: "part" })), episode, { signal: mounted.signal, isMain });
    }
  }

  state.watch([key], () => {
    mounted?.abort();
    stamp = null;
    refresh();
  });
  addEventListener("changed", refresh);
  return root;
}
