// Puts the page together, and follows the store. The window gets the event "changed" whenever the store has.

import { ask } from "./api.js";
import { frame } from "./episode.js";
import { bind } from "./keys.js";
import { mark } from "./marks.js";
import { $ } from "./parts.js";
import * as state from "./state.js";
import "./table.js";

let version = "";

async function look() {
  const now = await ask("version");
  $("#path").textContent = document.title = now.path.split("/").pop();
  if (String(now.version) === version) return;
  version = String(now.version);
  dispatchEvent(new Event("changed"));
}

$("#episodes").append(frame("episode"), frame("beside"));
for (const [key, label, good] of [["g", "good", true], ["b", "bad", false], ["u", "unmark", null]]) {
  bind(key, label, () => mark(Number(state.get("episode")), good));
}
addEventListener("edited", look);
setInterval(look, 1000);
look();
