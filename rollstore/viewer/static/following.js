// Following the store. The window gets the event "changed" whenever the store has, and when the server is back.

import { ask, notice, report } from "./api.js";
import { $ } from "./parts.js";

let seen = null;
let failure = null;

// The identity of the store that the page shows.
export const identity = () => seen?.identity ?? null;

async function look() {
  let now;
  try {
    now = await ask("version");
  } catch (error) {
    if (failure !== error.message) report(error.message);
    failure = error.message;
    return;
  }
  const isBack = failure !== null || (seen !== null && seen.run !== now.run);
  if (!isBack && JSON.stringify(now) === JSON.stringify(seen)) return;
  if (isBack) report("");
  if (seen?.identity && seen.identity !== now.identity) notice("Another store has taken the place of this one.");
  [seen, failure] = [now, null];
  document.title = now.path.split("/").pop();
  Object.assign($("#path"), { textContent: document.title, title: now.path });
  dispatchEvent(new CustomEvent("changed", { detail: { isBack } }));
}

export async function follow() {
  addEventListener("edited", look);
  for (;;) {
    const began = performance.now();
    await look();
    const rest = 1000 + 4 * Math.min(performance.now() - began, 2000); // A slow store is asked less often.
    await new Promise((wake) => setTimeout(wake, rest));
  }
}
