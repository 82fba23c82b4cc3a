// The list of episodes: it loads the page that the URL names, and finds the next episode.

import { ask, NO_ANSWER } from "./api.js";
import { columnMenu } from "./columns.js";
import { explain } from "./filter.js";
import { bind } from "./keys.js";
import { pane } from "./panes.js";
import { $, counted, element } from "./parts.js";
import { returnsChart } from "./returns.js";
import * as state from "./state.js";
import { episodeTable } from "./table.js";

const QUERY = ["where", "order", "descending", "columns"];
const NOTHING = { columns: [], offered: [], rows: [], words: [], page: 0, pages: 1, returns: { points: [] } };
const [table, chart, menu] = [episodeTable(open), returnsChart(open), columnMenu()];
const earlier = element("button", { id: "earlier", onclick: () => turnTo(shown.page) }, "Previous");
const later = element("button", { id: "later", onclick: () => turnTo(shown.page + 2) }, "Next");
const pageBox = element("input", { id: "page", type: "number", min: 1, ariaLabel: "Page" });
const pageCount = element("span", { id: "pages" });

let shown = NOTHING;
let shownQuery = null;
let loading = null; // the request under way
let isOutdated = false; // whether the store has changed since that began
let trail = []; // the ids of the last page that had the open episode, which a mark may since have filtered out
let isElsewhere = false; // whether the user has gone to other rows since opening the episode
let moves = Promise.resolve();

const query = () => Object.fromEntries(QUERY.map((key) => [key, state.get(key)]));
const isShown = () => JSON.stringify(query()) === shownQuery;
const ids = () => shown.rows.map(([id]) => id);
const turnTo = (page) => state.set({ page }, { push: true });

// The URL counts pages from 1. Without one, it means the page of the open episode.
const namedPage = () => (/^0*[1-9]\d{0,14}$/.test(state.get("page")) ? state.get("page") - 1 : null);
const pageInUrl = (id) => (shown.page === 0 && (id === null || ids().includes(id)) ? null : shown.page + 1);

function open(id, { push = true } = {}) {
  state.set({ episode: id, page: ids().includes(id) ? pageInUrl(id) : null }, { push });
}

// A later request takes the place of an earlier one, which then gives null.
async function load(place) {
  loading?.abort();
  const [mine, asked] = [new AbortController(), query()];
  [loading, isOutdated] = [mine, false];
  $("#list").ariaBusy = true;
  let problem = "";
  try {
    shown = await ask("table", { ...asked, ...place }, null, mine.signal);
  } catch (error) {
    if (mine.signal.aborted) return null;
    if (error.message === NO_ANSWER) throw error;
    [shown, problem] = [NOTHING, error.message];
  } finally {
    if (loading === mine) {
      loading = null;
      $("#list").ariaBusy = false;
    }
  }
  shownQuery = JSON.stringify(asked);
  draw(problem);
  if (isOutdated) setTimeout(refresh);
  return problem ? null : shown;
}

function draw(problem) {
  const { matching, total, words, page, pages } = shown;
  const some = state.get("where") ? `${counted(matching ?? 0)} of ` : "";
  const all = `${counted(total ?? 0)} episode${total === 1 ? "" : "s"}`;
  $("#count").textContent = problem ? "" : `${some}${all}${words.length ? " with these words" : ""}`;
  explain(problem, shown.notes);
  state.setWords(words);
  Object.assign(pageBox, { max: pages }, document.activeElement === pageBox ? {} : { value: page + 1 });
  pageCount.textContent = `of ${counted(pages)}`;
  [earlier.disabled, later.disabled] = [page === 0, page + 1 >= pages];
  table.draw(shown);
  chart.draw(shown.returns);
  menu.draw(shown);
  keepTrail();
}

function keepTrail() {
  if (ids().includes(state.id())) [trail, isElsewhere] = [ids(), false];
}

async function show(page) {
  const found = await load(page === null ? { around: state.id() } : { page });
  if (!found) return;
  if (state.get("episode") === null && found.rows.length) open(ids()[0], { push: false });
  else state.set({ page: pageInUrl(state.id()) });
}

// A store that changes all the time must not keep a request from ever ending.
function refresh() {
  if (loading) isOutdated = true;
  else return show(namedPage() ?? (isShown() && shown !== NOTHING ? shown.page : null));
}

function navigate() {
  const page = namedPage();
  const isHere =
    page === null ? ids().includes(state.id()) || (state.id() === null && !shown.page) : page === shown.page;
  keepTrail();
  if (!isShown() || !isHere) {
    [isElsewhere, trail] = [page !== null, []];
    show(page);
  } else if (loading) show(shown.page);
}

async function move(by, push) {
  const [now, here] = [state.id(), ids()];
  const ahead = by > 0 ? trail : trail.toReversed();
  if (!here.includes(now) && (now === null || isElsewhere))
    return here.length && open(here.at(by > 0 ? 0 : -1), { push });
  const next = ahead.includes(now) ? ahead.slice(ahead.indexOf(now) + 1).find((id) => here.includes(id)) : undefined;
  if (next !== undefined && isShown()) return open(next, { push });
  const found = await load({ around: now, by, page: shown.page });
  if (!found || state.id() !== now) return;
  if (found.neighbour !== null) open(found.neighbour, { push });
  else state.set({ page: pageInUrl(now) });
}

// A key waits until the arrows before it have found their episode, so that a quick mark lands on the right one.
export async function inTurn(action) {
  const done = moves.then(action);
  moves = done.catch(() => {});
  await done;
}

export function mountList(root) {
  const pages = element("label", { className: "faint" }, "page ", pageBox, " ", pageCount);
  const title = element("div", { className: "bar" }, element("h3", { id: "count" }), menu.root);
  root.append(chart.root, pane("table", title, table.root, element("nav", {}, earlier, pages, later)));
  pageBox.onchange = () => {
    pageBox.blur();
    pageBox.value = Math.min(Math.max(Math.round(pageBox.value), 1), shown.pages);
    turnTo(pageBox.value);
  };
  state.perEpisode("page");
  state.watch(["episode"], () => {
    isElsewhere = false;
  });
  state.watch([...QUERY, "page", "episode"], navigate);
  addEventListener("changed", refresh);
  // A key that is held down makes one entry in the history.
  bind(["ArrowUp", "ArrowDown"], "episode", ({ key, repeat }) => {
    if (!(repeat && loading)) inTurn(() => move(key === "ArrowUp" ? -1 : 1, !repeat));
  });
}
