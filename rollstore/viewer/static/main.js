// Puts the page together.

import { report } from "./api.js";
import { frame } from "./episode.js";
import { mountFilter } from "./filter.js";
import { follow } from "./following.js";
import { bind } from "./keys.js";
import { inTurn, mountList } from "./list.js";
import { mark } from "./marks.js";
import { $ } from "./parts.js";
import * as state from "./state.js";

function markOpen(good) {
  inTurn(() => {
    if (state.id() !== null) mark(state.id(), good); // The next key need not wait for the server.
  });
}

state.watch(["episode", "where"], () => report(""));
mountList($("#list"));
mountFilter();
$("#episodes").append(frame("episode"), frame("beside"));
bind("g", "good", () => markOpen(true));
bind("b", "bad", () => markOpen(false));
bind("u", "unmark", () => markOpen(null));
follow();
