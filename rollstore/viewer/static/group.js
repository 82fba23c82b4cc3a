// The open episode's group: its rollouts by score, and the prompt that they share.

import { ask } from "./api.js";
import { markButtons } from "./marks.js";
import { pane } from "./panes.js";
import { counted, element, written } from "./parts.js";
import * as state from "./state.js";
import { Transcript } from "./transcript.js";

const plural = (count, noun) => `${counted(count)} ${noun}${count === 1 ? "" : "s"}`;

function summary({ name, size, mean, scored }) {
  const of = scored < size ? ` of the ${counted(scored)} with a finite score` : "";
  const average = mean === null ? "no finite scores" : `mean ${written(mean)}${of}`;
  return [
    element("h3", { title: name }, `Group ${name}`),
    element("span", { className: "mean" }, `${plural(size, "rollout")}, ${average}`),
  ];
}

// A bar from the mean to the score, on one scale for all pages.
function lead({ score, standing }, { mean, range }) {
  const share = standing ? Math.min(Math.abs(Number(score) - mean) / Math.max(mean - range[0], range[1] - mean), 1) : 0;
  return element("span", { className: `lead ${standing}` }, element("i", { style: `width: ${50 * share}%` }));
}

function row(rollout, rank, group, open) {
  const { id, score, standing, good, length, turns, reply } = rollout;
  const isBeside = state.get("beside") === String(id);
  const show = (changes) => state.set({ ...changes, max: null }, { push: true }); // The list may be filling the window.
  const onclick = () => show({ episode: id, ...(isBeside && { beside: open }) }); // That exchanges the two.
  const beside = element("button", { className: "put-beside", ariaPressed: isBeside, disabled: id === open }, "Beside");
  beside.onclick = () => show({ beside: isBeside ? null : id });
  const opening = element(
    "button",
    { className: "open", onclick },
    element("span", { className: "rank faint" }, counted(rank + 1)),
    element("span", { className: "id" }, `#${id}`),
    element(
      "b",
      { className: `score ${standing}`, title: standing && `${standing} the mean` },
      written(score ?? "no score"),
    ),
    lead(rollout, group),
    element("span", { className: "size faint" }, turns ? plural(turns, "turn") : plural(length, "step")),
    element("span", { className: "reply" }, reply),
  );
  return element("div", { className: "rollout", ariaCurrent: id === open }, opening, markButtons(id, good), beside);
}

function pager({ start, size, pageRows, rows, rank }) {
  if (size <= pageRows) return [];
  const page = start / pageRows;
  const last = Math.ceil(size / pageRows) - 1;
  const button = (label, to) =>
    element(
      "button",
      { disabled: to === page || to < 0 || to > last, onclick: () => state.set({ group: to + 1 }) },
      label,
    );
  const where = element("output", {}, `${counted(start + 1)} to ${counted(start + rows.length)} of ${counted(size)}`);
  const own = button("The open one", Math.floor(rank / pageRows));
  return [button("Best", 0), button("Better", page - 1), where, button("Worse", page + 1), button("Worst", last), own];
}

// It is fetched when it is unfolded.
function sharedPrompt({ shared, rows, size }, signal) {
  const whose = rows.length < size ? "the rollouts on this page" : "all of them";
  const heading = element("summary", {}, `The prompt that ${whose} share: ${plural(shared, "message")}`);
  const details = element("details", { className: "shared" }, heading);
  details.ontoggle = async () => {
    state.set({ prompt: details.open ? 1 : null });
    if (!details.open || details.children.length > 1) return;
    const prompt = new Transcript(
      { id: Math.min(...rows.map((each) => each.id)), turns: shared, search: null },
      signal,
    );
    details.append(prompt.box);
    await prompt.load(0);
  };
  details.open = state.get("prompt") !== null;
  return details;
}

export function showGroup(root, id, signal) {
  const [title, prompt] = [element("div", { className: "bar summary" }), element("div")];
  const [list, pages] = [
    element("div", { className: "rollouts", tabIndex: 0 }),
    element("div", { className: "bar pages" }),
  ];
  const made = pane("group", title, prompt, list, pages);
  let [group, shown, promptShown, isAsking, isDue] = [null, "", "", false, false];

  // Marks and other processes change the group often, so a drawing keeps the focus and the place.
  function draw() {
    const buttons = () => [...made.querySelectorAll("button")];
    const focused = buttons().indexOf(document.activeElement);
    title.replaceChildren(...summary(group));
    list.replaceChildren(...group.rows.map((each, at) => row(each, group.start + at, group, id)));
    pages.replaceChildren(...pager(group));
    buttons()[focused]?.focus({ preventScroll: true });
    const prompted = String([group.shared, group.rows.map((each) => each.id)]);
    if (prompted !== promptShown) prompt.replaceChildren(...(group.shared ? [sharedPrompt(group, signal)] : []));
    promptShown = prompted;
  }

  async function load() {
    const page = Number(state.get("group"));
    const start = group?.start;
    group = await ask("group", { id, page: Number.isSafeInteger(page) && page > 0 ? page - 1 : null }, null, signal);
    if (JSON.stringify(group) === shown) return;
    shown = JSON.stringify(group);
    if (!group) return made.remove();
    if (!made.isConnected) root.append(made);
    draw();
    if (start === group.start) return;
    const current = list.querySelector('[aria-current="true"]');
    list.scrollTop = current ? current.offsetTop - (list.clientHeight - current.offsetHeight) / 2 : 0;
  }

  // One request at a time, however often the store changes.
  async function refresh() {
    isDue = true;
    if (isAsking) return;
    isAsking = true;
    try {
      while (isDue) {
        isDue = false;
        await load();
      }
    } finally {
      isAsking = false;
    }
  }

  state.watch(["group"], refresh, signal);
  state.watch(["beside"], () => group && draw(), signal);
  addEventListener("changed", refresh, { signal });
  return refresh();
}
