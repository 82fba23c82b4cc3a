import random
import re
from collections import Counter
from itertools import pairwise

import pytest

import rollstore as rs
from rollstore.query import highlights
from rollstore.read.loading import load
from rollstore.store import database_of
from rollstore.viewer.blocks import Block
from rollstore.viewer.pieces import Pieces, cuts
from rollstore.viewer.transcript import transcript
from tests.support import sample

WORDS = ["run", "Runs", "running", "rerun", "café", "CAFES", "cafeteria", "naïve", "naive", "x_run", "run2", "“run”"]
WORDS += ["東京", "京都", "Straße", "किताब", "किताबें", "it's"]


def test_a_word_is_highlighted_in_just_the_texts_that_the_search_finds(store):
    with store.writer() as writer:
        for word in WORDS:
            writer.add({}, messages=[{"role": "user", "content": f"({word})."}])
    for query in ("RUNNING", "cafe", "naive", "京", "straße", "किताब", "it", '"un"', '"CAFÉ)"', "nothing"):
        pattern = highlights.pattern(query, WORDS)
        highlighted = [id for id, word in enumerate(WORDS) if pattern.search(f"({word}).")]
        assert highlighted == sorted(store.search(query, limit=100)["id"].to_pylist()), query


def test_the_pieces_of_a_text_are_all_of_it_and_each_match_is_where_it_is_said_to_be():
    draw = random.Random(0)
    for _ in range(30):
        parts = draw.choices(
            ["a b", " ", "\n", "x" * 3000, "😀"], [draw.random() for _ in range(5)], k=draw.randrange(400)
        )
        blocks = [Block("text", "a b"), Block("turn"), Block(draw.choice(["text", "result"]), "".join(parts))]
        pieces, edges = Pieces(blocks, '"a b"'), cuts(blocks[2])
        runs = [pieces.runs(2, piece) for piece in range(len(edges) - 1)]
        assert "".join(text for piece in runs for text, _ in piece) == blocks[2].text
        assert all(stop - start <= 40_000 for start, stop in pairwise(edges))
        assert pieces.page(0)["matches"] == 1 + parts.count("a b")
        for match in range(1, 1 + parts.count("a b")):
            found = [(at, text) for at, piece in enumerate(runs) for text, number in piece if number == match]
            assert "".join(text for _, text in found) == "a b"
            assert pieces.match(match) == {"block": 2, "piece": found[0][0]}


@pytest.mark.parametrize(
    ("log", "pictures"),
    [("atif-harbor", 0), ("verifiers-wordle", 0), ("nemo-gym-workplace", 0), ("nemo-gym-circle-click", 5)],
)
def test_the_transcripts_of_real_logs_have_every_message_and_call_that_sql_has(store, log, pictures):
    rs.ingest(store.path, sample(f"public/{log}"))
    version, kinds = database_of(store).version(), Counter()
    for id in store.select().ids.tolist():
        blocks = transcript(load(version, version.find_one(id)))
        kinds.update(block.kind for block in blocks)
        shown = "".join("".join(block.text for block in blocks).split())
        for content in store.sql(f"select content from messages where episode_id = {id}")["content"].to_pylist():
            assert all("".join(part.split()) in shown for part in re.split(r"</?think>|\[image_url]", content or ""))
        names = Counter(store.sql(f"select name from tool_calls where episode_id = {id}")["name"].to_pylist())
        assert names <= Counter(block.text for block in blocks if block.kind == "call")  # A restart repeats some.
    assert kinds["turn"] and kinds["picture"] == pictures
