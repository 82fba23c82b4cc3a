// The rows of a page of episodes.

import { element, written } from "./parts.js";
import * as state from "./state.js";

const isDescending = () => /^(1|true)$/.test(state.get("descending"));

function heading(name, isNumber) {
  const isSorted = (state.get("order") ?? "id") === name;
  const descending = isSorted && !isDescending() ? 1 : null;
  const onclick = () => state.set({ order: name === "id" ? null : name, descending, page: 1 }, { push: true });
  const ariaSort = isSorted ? (isDescending() ? "descending" : "ascending") : null;
  return element("th", { onclick, ariaSort, className: isNumber ? "number" : "" }, element("button", { name }, name));
}

function cell(name, value, isNumber) {
  if (name === "good" && typeof value === "boolean") {
    const mark = value ? "good" : "bad";
    return element("td", { className: mark }, element("span", {}, mark));
  }
  return element("td", isNumber ? { className: "number" } : { title: written(value) }, written(value));
}

// A click calls `open` with the row's id. With shift, it shows that episode beside the open one.
export function episodeTable(open) {
  const [head, body] = [element("thead"), element("tbody")];
  const empty = element("p", { className: "empty", hidden: true });
  const root = element("div", { id: "rows" }, element("table", {}, head, body), empty);
  let drawn = {};

  function line(columns, row, numeric) {
    const [id] = row;
    const onclick = ({ shiftKey }) => (shiftKey ? state.set({ beside: id }, { push: true }) : open(id));
    const made = element("tr", { onclick }, ...row.map((value, at) => cell(columns[at], value, numeric[at])));
    made.dataset.id = id;
    return made;
  }

  function highlight() {
    for (const row of body.children) {
      row.ariaSelected = Number(row.dataset.id) === state.id();
      row.classList.toggle("pinned", row.dataset.id === state.get("beside"));
    }
  }

  // Only the rows scroll. In a narrow window, scrollIntoView would also pull the page away from the episode.
  function reveal() {
    const row = body.querySelector('[aria-selected="true"]');
    if (!row) return;
    const lowest = row.offsetTop + row.offsetHeight - root.clientHeight;
    root.scrollTop = Math.min(Math.max(root.scrollTop, lowest), row.offsetTop - head.offsetHeight);
  }

  function draw({ columns, rows, page, total }) {
    const view = JSON.stringify([page, ...["where", "order", "descending"].map(state.get)]);
    const content = JSON.stringify([view, columns, rows, total]);
    if (content === drawn.content) return;
    const numeric = columns.map((_, at) => rows.some((row) => typeof row[at] === "number"));
    const focused = head.querySelector(":focus-visible")?.name;
    head.replaceChildren(element("tr", {}, ...columns.map((name, at) => heading(name, numeric[at]))));
    [...head.querySelectorAll("button")].find(({ name }) => name === focused)?.focus();
    body.replaceChildren(...rows.map((row) => line(columns, row, numeric)));
    empty.hidden = rows.length > 0 || total === undefined;
    empty.textContent = total
      ? "No episode matches."
      : "There are no episodes yet. They appear here as they are stored.";
    highlight();
    if (view !== drawn.view) {
      root.scrollTop = 0;
      reveal();
    }
    drawn = { view, content };
  }

  state.watch(["episode", "beside"], highlight);
  state.watch(["episode"], reveal);
  return { root, draw };
}
