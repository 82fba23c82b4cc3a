// What there is to read of an episode: its transcript, and its group.

import { showGroup } from "./group.js";
import { matchBar } from "./matches.js";
import { pane } from "./panes.js";
import { element } from "./parts.js";
import * as state from "./state.js";
import { Transcript } from "./transcript.js";

state.perEpisode("place", "match", "group");

const searched = () => (state.words().length ? state.get("where") : null);

export async function mount(root, episode, { signal, isMain }) {
  // Neither waits for the other, and the style sheet puts them in order.
  await Promise.all([showTranscript(root, episode, isMain, signal), isMain && showGroup(root, episode.id, signal)]);
}

// The place is kept as "episode_block_piece_share", so that one episode's never serves for another.
function keptPlace(key, id) {
  const [episode, block, piece, share] = (state.get(key) ?? "").split("_").map(Number);
  return episode === id && [block, piece].every(Number.isInteger) && Number.isFinite(share)
    ? { block, piece, share }
    : null;
}

async function showTranscript(root, { id, stamp }, isMain, signal) {
  const key = isMain ? "place" : "besideplace";
  let written = state.get(key);
  const transcript = new Transcript({ id, stamp, search: searched() }, signal, (place) => {
    written = place && [id, place.block, place.piece, +place.share.toFixed(5)].join("_");
    state.set({ [key]: written });
  });
  await transcript.load(keptPlace(key, id)?.block ?? 0);
  if (!transcript.total) return;
  const matches = matchBar(transcript, isMain, signal);
  const made = pane(
    "transcript",
    element("div", { className: "bar" }, element("h3", {}, "Transcript"), matches.bar),
    transcript.box,
  );
  made.classList.toggle("conversation", transcript.isRollout);
  let filter = state.get("where");

  // After a reload the words arrive later than the transcript, and must not take the reader from their place.
  async function search() {
    const hasPlace = keptPlace(key, id) || (isMain && state.get("match"));
    const stays = filter === state.get("where") && hasPlace;
    filter = state.get("where");
    await transcript.search(searched());
    await matches.begin(!stays);
  }

  root.append(made);
  const place = keptPlace(key, id);
  if (place) {
    await transcript.go(place);
    made.scrollIntoView({ block: "nearest" });
  }
  state.watch(["words"], search, signal);
  state.watch([key], () => state.get(key) !== written && transcript.go(keptPlace(key, id)), signal);
  await search();
}
