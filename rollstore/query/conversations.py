"""The views `messages` and `tool_calls`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from rollstore.query import cells
from rollstore.query.scan import Scan, in_order, per_batch
from rollstore.query.tool_calls import calls_in
from rollstore.query.views import View
from rollstore.read.conversation import turns_of
from rollstore.schema.field import TEXT
from rollstore.schema.messages import RESTART, ROLES, Turn, text_of

_EPISODES = 4096  # mapped at a time
_ROW_BYTES = 256  # for a row's Python objects
Row = tuple[Any, ...]


class ConversationView(View):
    def __init__(self, scan: Scan, fields: dict[str, pa.DataType]) -> None:
        super().__init__(scan, {"episode_id": pa.int64(), "turn": pa.int64()} | fields)

    def _rows(self, turns: list[Turn]) -> Iterator[Row]:
        """An episode's rows, without its id."""
        raise NotImplementedError

    def _tables(self, episodes: np.ndarray, names: list[str]) -> Iterator[pa.Table]:
        rows, size = list[Row](), 0
        for id, turns in self._conversations(episodes):
            for row in self._rows(turns):
                rows.append((id, *row))
                size += _ROW_BYTES + sum(len(cell) for cell in row if type(cell) is str)
                if not per_batch(4 * size):  # A character can take 4 bytes.
                    yield self._table(rows, names)
                    rows, size = [], 0
        if rows:
            yield self._table(rows, names)

    def _conversations(self, episodes: np.ndarray) -> Iterator[tuple[int, list[Turn]]]:
        """No column of pictures is loaded, so they stay placeholders."""
        specs = self._scan.specs
        texts = [name for name in ROLES if name in specs and specs[name].codec == TEXT]
        for start in range(0, len(episodes) if texts else 0, _EPISODES):
            selection = self._scan.mapped(episodes[start : start + _EPISODES], [*texts, RESTART])
            for position in in_order(selection, np.arange(len(selection))):
                self._scan.check_time()
                yield int(selection.ids[position]), turns_of(selection, position)

    def _table(self, rows: list[Row], names: list[str]) -> pa.Table:
        columns = zip(self.schema, zip(*rows, strict=True), strict=True)
        return pa.table(
            {
                field.name: pa.array(values, field.type) if field.type == pa.int64() else cells.texts(values)
                for field, values in columns
                if field.name in names
            }
        )


class MessagesView(ConversationView):
    def __init__(self, scan: Scan) -> None:
        super().__init__(
            scan, {"role": cells.TEXTS, "content": cells.TEXTS, "step": pa.int64(), "sequence": pa.int64()}
        )

    def _rows(self, turns: list[Turn]) -> Iterator[Row]:
        for number, turn in enumerate(turns):
            role = turn.message["role"]
            yield number, None if role is None else str(role), text_of(turn.message), turn.step, turn.sequence


class ToolCallsView(ConversationView):
    def __init__(self, scan: Scan) -> None:
        super().__init__(scan, dict.fromkeys(("name", "arguments", "result"), cells.TEXTS))

    def _rows(self, turns: list[Turn]) -> Iterator[Row]:
        return ((call.turn, call.name, call.arguments, call.result) for call in calls_in(turns))
