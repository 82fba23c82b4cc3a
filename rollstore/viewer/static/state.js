// The whole view, which the URL holds. The key "episode" is the hash, and all others are in the query string.

const WRITE_MILLISECONDS = 200; // Browsers ignore a page that rewrites its URL much more often.
const watchers = new Set();
const ofEpisode = new Set();
let values = inUrl();
let searched = [];
let timer = null;

function inUrl() {
  const found = new Map(new URLSearchParams(location.search));
  found.delete("episode");
  return location.hash ? found.set("episode", location.hash.slice(1)) : found;
}

function url() {
  const query = String(new URLSearchParams([...values].filter(([key]) => key !== "episode")));
  return `${location.pathname}${query && "?"}${query}${values.has("episode") ? `#${get("episode")}` : ""}`;
}

// The entries of the history that were written here have a state. One that the user has typed has none.
const write = () => history.replaceState("view", "", url());

function writeSoon() {
  if (timer !== null) return;
  const first = url();
  write();
  timer = setTimeout(() => {
    timer = null;
    if (url() !== first) writeSoon();
  }, WRITE_MILLISECONDS);
}

const changedKeys = (old, now) => [...old.keys(), ...now.keys()].filter((key) => old.get(key) !== now.get(key));

function tell(changed) {
  for (const watcher of [...watchers]) {
    if (watchers.has(watcher) && watcher.keys.some((key) => changed.includes(key))) watcher.action();
  }
}

export const get = (key) => values.get(key) ?? null;

// The open episode's id, or null if the hash is none.
export const id = () => (/^\d{1,15}$/.test(get("episode")) ? Number(get("episode")) : null);

// null removes a key. With `push`, Back returns to the view as it was.
export function set(changes, { push = false } = {}) {
  const next = new Map(values);
  if ("episode" in changes && get("episode") !== null && String(changes.episode) !== get("episode")) {
    for (const key of ofEpisode) next.delete(key);
  }
  for (const [key, value] of Object.entries(changes)) {
    if (value === null) next.delete(key);
    else next.set(key, String(value));
  }
  const changed = changedKeys(values, next);
  if (!changed.length) return;
  if (push && timer !== null) write();
  values = next;
  if (push) history.pushState("view", "", url());
  else writeSoon();
  tell(changed);
}

// Watchers are called in the order in which they began to watch.
export function watch(keys, action, signal) {
  if (signal?.aborted) return;
  const watcher = { keys, action };
  watchers.add(watcher);
  signal?.addEventListener("abort", () => watchers.delete(watcher));
}

// These keys are removed when another episode opens.
export function perEpisode(...keys) {
  for (const key of keys) ofEpisode.add(key);
}

// The words and phrases of the filter, if it is a search. Watch the key "words" to follow them.
export const words = () => searched;

export function setWords(found) {
  if (JSON.stringify(found) === JSON.stringify(searched)) return;
  searched = found;
  tell(["words"]);
}

addEventListener("popstate", (event) => {
  const old = values;
  values = inUrl();
  if (event.state === null) {
    if (old.get("episode") !== values.get("episode")) for (const key of ofEpisode) values.delete(key);
    write();
  }
  tell(changedKeys(old, values));
});
write();
