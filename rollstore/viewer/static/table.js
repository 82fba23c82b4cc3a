// The rows of a page of episodes.

import { element, written } from "./parts.js";
import * as state from "./state.js";

const isDescending = () => /^(1|true)$/.test(state.get("descending"));

function heading(name, isWhole) {
  const isSorted = (state.get("order") ?? "id") === name;
  const descending = isSorted && !isDescending() ? 1 : null;
  const onclick = () => state.set({ order: name === "id" ? null : name, descending, page: 1 }, { push: true });
  const ariaSort = isSorted ? (isDescending() ? "descending" : "ascending") : null;
  return element("th", { onclick, ariaSort, className: isWhole ? "number" : "" }, element("button", { name }, name));
}

const fractionOf = (value) => /\.\d+$/.exec(written(value))?.[0] ?? "";

// The longest fraction in a column, or null if it has no numbers.
function fractionWidth(values) {
  const numbers = values.filter((value) => typeof value === "number");
  return numbers.length ? Math.max(...numbers.map((value) => fractionOf(value).length)) : null;
}

// Points lie under one another, and late digits are faint, so that exact numbers are still easy to compare.
function number(value, width) {
  const [text, fraction] = [written(value), fractionOf(value)];
  const late = element("span", { className: "late" }, fraction.slice(4));
  const rest = element("span", { className: "fraction" }, fraction.slice(0, 4), late);
  rest.style.minWidth = `${width}ch`;
  return element("td", { className: "number" }, text.slice(0, text.length - fraction.length), rest);
}

function cell(name, value, width) {
  if (name === "good" && typeof value === "boolean") {
    const mark = value ? "good" : "bad";
    return element("td", { className: mark }, element("span", {}, mark));
  }
  return width === null ? element("td", { title: written(value) }, written(value)) : number(value, width);
}

// A click calls `open` with the row's id. With shift, it shows that episode beside the open one.
export function episodeTable(open) {
  const [head, body] = [element("thead"), element("tbody")];
  const empty = element("p", { className: "empty", hidden: true });
  const root = element("div", { id: "rows" }, element("table", {}, head, body), empty);
  let drawn = {};

  function line(columns, row, widths) {
    const [id] = row;
    const onclick = ({ shiftKey }) => (shiftKey ? state.set({ beside: id }, { push: true }) : open(id));
    const made = element("tr", { onclick }, ...row.map((value, at) => cell(columns[at], value, widths[at])));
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
    const widths = columns.map((_, at) => fractionWidth(rows.map((row) => row[at])));
    const focused = head.querySelector(":focus-visible")?.name;
    head.replaceChildren(element("tr", {}, ...columns.map((name, at) => heading(name, widths[at] === 0))));
    [...head.querySelectorAll("button")].find(({ name }) => name === focused)?.focus();
    body.replaceChildren(...rows.map((row) => line(columns, row, widths)));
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
