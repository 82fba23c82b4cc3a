// The frame around an open episode: its title, marks and attributes, and then its parts.

import { ask, NO_ANSWER, withdraw } from "./api.js";
import { markButtons, showMark } from "./marks.js";
import { counted, element, written } from "./parts.js";
import * as player from "./player.js";
import * as reading from "./reading.js";
import * as state from "./state.js";

const SHORT_LETTERS = 90;

// A long text shows its beginning, and unfolds.
function attribute([name, value]) {
  const text = written(value);
  const beginning = [...text.slice(0, 2 * SHORT_LETTERS).split("\n")[0]].slice(0, SHORT_LETTERS).join("");
  if (beginning === text) return element("div", {}, element("dt", {}, name), element("dd", {}, text));
  const summary = element("summary", {}, element("span", {}, `${beginning}…`));
  const whole = element("details", {}, summary, element("div", { tabIndex: 0 }, text));
  return element("div", { className: "long" }, element("dt", {}, name), element("dd", {}, whole));
}

function steps({ length, trimmed: [before, after] }) {
  const hidden =
    before || after ? `, without ${counted(before)} trimmed at the start and ${counted(after)} at the end` : "";
  return `${counted(length)} step${length === 1 ? "" : "s"}${hidden}`;
}

function besideButton(id, isMain) {
  const onclick = () => state.set({ beside: isMain ? id : null }, { push: true });
  const title = isMain ? "Keep this episode beside the next ones. Shift and a click on a row does that too." : "";
  return element("button", { onclick, title }, isMain ? "Compare" : "Close");
}

// Shows the episode that a key of the state names: "episode" or "beside".
export function frame(key) {
  const isMain = key === "episode";
  const [title, length, controls] = [
    element("h2"),
    element("span", { className: "faint" }),
    element("div", { className: "bar" }),
  ];
  const [about, parts] = [element("dl", { className: "about" }), element("div", { className: "parts" })];
  const header = element("header", {}, title, length, controls);
  const root = element("article", { className: isMain ? "episode" : "episode beside", hidden: true });
  let asking = null;
  let isOutdated = false;
  let mounted = null;
  let shown = {};

  function unmount() {
    mounted?.abort();
    shown = { ...shown, stamp: null };
  }

  function close() {
    shown = {};
    for (const each of [title, length, controls, about, parts, root]) each.replaceChildren();
  }

  function showAbsence(id, error) {
    const wasShown = error.status === 404 && shown.named === id;
    unmount();
    withdraw(); // The parts may have failed for the same reason.
    shown = { named: wasShown ? id : null };
    title.textContent = `Episode ${id}`;
    length.textContent = "";
    about.replaceChildren();
    controls.replaceChildren(...(isMain ? [] : [besideButton(id, isMain)]));
    const message = wasShown ? `Episode ${id} is no longer in the store.` : error.message;
    parts.replaceChildren(element("p", { className: "empty", role: "status" }, message));
  }

  // What has not changed stays as it is, with its focus and its unfolded texts.
  function showHead(episode) {
    const { id, length: _, ...rest } = episode.about;
    const good = typeof rest.good === "boolean" ? rest.good : null;
    if (good !== null) delete rest.good;
    title.textContent = `Episode ${id}`;
    length.textContent = steps(episode);
    if (shown.id !== id) controls.replaceChildren(besideButton(id, isMain), markButtons(id, good));
    showMark(id, good);
    const attributes = JSON.stringify(rest);
    if (shown.attributes !== attributes) about.replaceChildren(...Object.entries(rest).map(attribute));
    shown = { ...shown, id, attributes };
  }

  // The parts keep their height meanwhile, so that the page stays where it was scrolled to.
  async function mount(episode) {
    if (shown.stamp) withdraw(); // The parts may have failed because the episode had changed.
    unmount();
    const mine = new AbortController();
    [mounted, shown.stamp] = [mine, episode.stamp];
    parts.style.minHeight = `${parts.offsetHeight}px`;
    parts.replaceChildren();
    const mounting = [player, reading].map((part) =>
      part.mount(parts.appendChild(element("div", { className: "part" })), episode, { signal: mine.signal, isMain }),
    );
    const failure = (await Promise.allSettled(mounting)).find(({ reason }) => reason);
    if (mine.signal.aborted) return;
    parts.style.minHeight = "";
    if (!failure) return;
    shown.stamp = null; // The next change of the store tries again.
    throw failure.reason;
  }

  async function load() {
    asking?.abort();
    const [mine, id] = [new AbortController(), state.get(key)];
    [asking, isOutdated, root.hidden] = [mine, false, id === null];
    try {
      if (id === null) return close();
      if (!root.contains(header)) root.append(header, about, parts);
      const episode = await ask("episode", { id }, null, mine.signal);
      showHead(episode);
      shown.named = id;
      if (shown.stamp !== episode.stamp) mount(episode);
    } catch (error) {
      if (mine.signal.aborted || error.message === NO_ANSWER) throw error;
      showAbsence(id, error);
    } finally {
      if (asking === mine) {
        asking = null;
        root.classList.remove("leaving");
        if (isOutdated) load();
      }
    }
  }

  state.watch([key], () => {
    unmount();
    root.classList.add("leaving");
    load();
  });
  addEventListener("changed", ({ detail }) => {
    if (detail?.isBack) shown.stamp = null; // A part may lack what it asked for meanwhile.
    if (asking) isOutdated = true;
    else load();
  });
  return root;
}
