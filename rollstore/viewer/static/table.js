// The list of episodes: filtering, sorting, paging, and following the store.

import { ask, report } from "./api.js";
import { bind } from "./keys.js";
import { $, element, written } from "./parts.js";
import { plot } from "./plotting.js";
import * as state from "./state.js";

const current = () => (state.get("episode") === null ? null : Number(state.get("episode")));

const query = { where: "", order: "id", descending: false, page: 0 };
let ids = [];
let pages = 1;
let last = Promise.resolve();

async function load(changes = {}) {
  // One after another, so that a refresh never takes the place of what the user has just asked for.
  const turn = last.then(() => show(changes));
  last = turn.catch(() => {});
  return turn;
}

async function show(changes) {
  const wanted = { ...query, ...changes };
  const found = await ask("table", wanted);
  Object.assign(query, wanted);
  state.setWords(found.words ?? []);
  if (Object.keys(changes).length) report(found.notes.join("\n"));
  ids = found.rows.map((row) => row[0]);
  pages = Math.max(Math.ceil(found.matching / found.pageRows), 1);
  const [matching, total] = [found.matching, found.total].map((count) => count.toLocaleString("en"));
  $("#count").textContent = query.where ? `${matching} of ${total} episodes` : `${total} episodes`;
  $("#page").textContent = `page ${query.page + 1} of ${pages.toLocaleString("en")}`;
  $("#earlier").disabled = query.page === 0;
  $("#later").disabled = query.page + 1 >= pages;
  $("thead").replaceChildren(element("tr", {}, ...found.columns.map(heading)));
  $("tbody").replaceChildren(...found.rows.map((row) => line(found.columns, row)));
  highlight();
  if (current() === null && ids.length) open(ids[0]);
  await drawReturns(found.returns);
}

function heading(name) {
  const sorted = query.order === name;
  const onclick = () => load({ order: name, descending: sorted && !query.descending, page: 0 });
  return element("th", { onclick, ariaSort: sorted ? (query.descending ? "descending" : "ascending") : null }, name);
}

function line(columns, row) {
  const cells = row.map((value, at) => {
    const mark = columns[at] === "good" && value !== null ? (value ? "good" : "bad") : "";
    return element("td", { className: mark }, mark || written(value));
  });
  return element("tr", { onclick: () => open(row[0]) }, ...cells);
}

async function drawReturns({ id, episodes, mean, low, high, drawn: what }) {
  const merged = episodes.some((count) => count > 1);
  const edge = { x: id, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
  const band = merged ? [{ ...edge, y: low }, { ...edge, y: high, fill: "tonexty", fillcolor: "#2f62d922" }] : [];
  const curve = { x: id, y: mean, name: "", mode: merged ? "lines" : "lines+markers", marker: { size: 4 } };
  const title = `${what} by episode${merged ? ": mean and range" : ""}`;
  const drawn = await plot($("#returns"), title, [...band, { ...curve, line: { width: 1.2, color: "#2f62d9" } }]);
  drawn.removeAllListeners("plotly_click");
  drawn.on("plotly_click", (click) => open(click.points[0].x));
}

function highlight() {
  [...$("tbody").children].forEach((row, at) => (row.ariaSelected = ids[at] === current()));
}

function open(id) {
  state.set({ episode: id });
  $('tr[aria-selected="true"]')?.scrollIntoView({ block: "nearest", inline: "start" });
}

async function move(by) {
  let at = ids.indexOf(current()) + by;
  if (ids.includes(current()) && !(at in ids)) {
    if (query.page + by < 0 || query.page + by >= pages) return;
    await load({ page: query.page + by });
    at = by > 0 ? 0 : ids.length - 1;
  }
  if (ids.length) open(ids[Math.max(at, 0)]);
}

$("#where").onkeydown = async (event) => {
  if (event.key === "Escape") event.target.blur();
  if (event.key !== "Enter") return;
  await load({ where: event.target.value.trim(), page: 0 });
  event.target.blur();
};
$("#earlier").onclick = () => load({ page: query.page - 1 });
$("#later").onclick = () => load({ page: query.page + 1 });
addEventListener("changed", () => load());
state.watch(["episode"], highlight);
bind(["ArrowUp", "ArrowDown"], "episode", (event) => move(event.key === "ArrowUp" ? -1 : 1));
bind("/", "filter", () => $("#where").select());
