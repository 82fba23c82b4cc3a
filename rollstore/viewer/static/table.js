// The list of episodes: filtering, sorting, paging, and following the store.

import { $, ask, element, plot, report, written } from "./parts.js";
import * as player from "./player.js";

const query = { where: "", order: "id", descending: false, page: 0 };
let ids = [];
let pages = 1;
let version = "";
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
  if (player.current() === null && ids.length) open(ids[0]);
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
  [...$("tbody").children].forEach((row, at) => (row.ariaSelected = ids[at] === player.current()));
}

function open(id) {
  history.replaceState(null, "", `#${id}`);
  player.open(id);
  highlight();
  $('tr[aria-selected="true"]')?.scrollIntoView({ block: "nearest", inline: "start" });
}

async function move(by) {
  let at = ids.indexOf(player.current()) + by;
  if (ids.includes(player.current()) && !(at in ids)) {
    if (query.page + by < 0 || query.page + by >= pages) return;
    await load({ page: query.page + by });
    at = by > 0 ? 0 : ids.length - 1;
  }
  if (ids.length) open(ids[Math.max(at, 0)]);
}

async function follow() {
  const began = performance.now();
  try {
    const now = await ask("version");
    $("#path").textContent = document.title = now.path.split("/").pop();
    if (String(now.version) !== version) {
      version = String(now.version);
      await load();
    }
  } finally {
    setTimeout(follow, 1000 + 4 * (performance.now() - began)); // a large store is asked less often
  }
}

$("#where").onkeydown = async (event) => {
  if (event.key === "Escape") event.target.blur();
  if (event.key !== "Enter") return;
  await load({ where: event.target.value.trim(), page: 0 });
  event.target.blur();
};
$("#earlier").onclick = () => load({ page: query.page - 1 });
$("#later").onclick = () => load({ page: query.page + 1 });
addEventListener("marked", () => load());

addEventListener("keydown", (event) => {
  if (event.target.id === "where" || event.ctrlKey || event.metaKey || event.altKey) return;
  const far = event.shiftKey ? 10 : 1;
  const action = {
    ArrowDown: () => move(1),
    ArrowUp: () => move(-1),
    ArrowRight: () => player.nudge(far),
    ArrowLeft: () => player.nudge(-far),
    Home: () => player.nudge(-Infinity),
    End: () => player.nudge(Infinity),
    " ": player.toggle,
    g: () => player.mark(player.current(), true),
    b: () => player.mark(player.current(), false),
    u: () => player.mark(player.current(), null),
    "/": () => $("#where").select(),
  }[event.key];
  if (!action) return;
  event.preventDefault();
  document.activeElement.blur();
  action();
});

if (/^#\d+$/.test(location.hash)) open(Number(location.hash.slice(1)));
follow();
