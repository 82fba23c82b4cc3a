"""A transcript in portions that a browser shows quickly: pages of blocks, and pieces of a long block's text."""

from bisect import bisect_right
from typing import Any

import numpy as np

from rollstore.query import highlights
from rollstore.schema.errors import InputError
from rollstore.viewer.blocks import Block

PAGE_BLOCKS = 100
_PIECE = 40_000
# How many characters and lines are shown before the reader asks for more.
_PROSE, _OUTPUT = (12_000, 300), (2_000, 30)


def cuts(block: Block) -> list[int]:
    """Where each piece of a block's text begins, and where the last ends. A piece ends with a line if it can."""
    text, (size, lines) = block.text, _PROSE if block.kind in ("text", "reasoning") else _OUTPUT
    if len(text) <= 1.5 * size and text.count("\n") <= 1.5 * lines:
        return [0, len(text)]
    found, size = [0], len("\n".join(text[:size].split("\n")[:lines])) + 1
    while (stop := found[-1] + size) < len(text):
        start = found[-1] + size // 2
        found.append(text.rfind("\n", start, stop) + 1 or text.rfind(" ", start, stop) + 1 or stop)
        size = _PIECE
    return [*found, len(text)]


class Pieces:
    """The matches of a search are numbered through the whole transcript, whichever part of it is shown."""

    def __init__(self, blocks: list[Block], search: str) -> None:
        self.blocks = blocks
        self._is_rollout = any(block.kind != "picture" for block in blocks)
        self._spans: dict[int, np.ndarray] = {}
        pattern = highlights.pattern(search, (block.text for block in blocks)) if search.strip() else None
        self._firsts = [0]  # the number of each block's first match
        for number, block in enumerate(blocks):
            if pattern and pattern.search(block.text):
                spans = (match.span() for match in pattern.finditer(block.text))
                self._spans[number] = np.fromiter(spans, np.dtype((np.int64, 2)))
            self._firsts.append(self._firsts[-1] + len(self._spans.get(number, ())))

    def block(self, number: int) -> Block:
        if not 0 <= number < len(self.blocks):
            raise InputError(f"the transcript has no part {number}; it may have changed, so reload the page")
        return self.blocks[number]

    def page(self, around: int) -> dict[str, Any]:
        """The page that has a block, or the last one."""
        start = max(min(around, len(self.blocks) - 1), 0) // PAGE_BLOCKS * PAGE_BLOCKS
        shown = [self._shown(number) for number in range(start, min(start + PAGE_BLOCKS, len(self.blocks)))]
        about = {"total": len(self.blocks), "matches": self._firsts[-1], "isRollout": self._is_rollout}
        return about | {"start": start, "blocks": shown}

    def _shown(self, number: int) -> dict[str, Any]:
        block = self.blocks[number]
        about = {"kind": block.kind, "label": block.label, "role": block.role, "isInCall": block.is_in_call}
        return about | {"cuts": cuts(block), "runs": self.runs(number, 0)}

    def runs(self, number: int, piece: int) -> list[tuple[str, int | None]]:
        """A piece's text in runs, each with the number of the match that it is, or None."""
        text, edges = self.block(number).text, cuts(self.block(number))
        if not 0 <= piece < len(edges) - 1:
            raise InputError(f"the text has no piece {piece}; it may have changed, so reload the page")
        at, stop = edges[piece : piece + 2]
        spans, runs = self._spans.get(number, np.zeros((0, 2), int)), list[tuple[str, int | None]]()
        first, last = int(spans[:, 1].searchsorted(at, "right")), int(spans[:, 0].searchsorted(stop))
        for match, (left, right) in enumerate(spans[first:last].clip(at, stop).tolist(), self._firsts[number] + first):
            runs += [(text[at:left], None), (text[left:right], match)]
            at = right
        return [run for run in (*runs, (text[at:stop], None)) if run[0]]

    def match(self, match: int) -> dict[str, int]:
        """The block and the piece in which a match begins."""
        if not 0 <= match < self._firsts[-1]:
            raise InputError(f"the transcript has no match {match}; it may have changed, so reload the page")
        number = bisect_right(self._firsts, match) - 1
        start = self._spans[number][match - self._firsts[number], 0]
        return {"block": number, "piece": bisect_right(cuts(self.blocks[number]), start) - 1}
