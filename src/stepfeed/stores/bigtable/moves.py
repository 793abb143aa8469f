"""Reading moves, and standing in for those that a writer never finished.

A hole shows only to the rank that draws it, so the step keeps its samples and the hole is given
another move. That is written on the hole's own row, on condition that the move is still absent:
every reader then gets the same, even if the move comes after all.
"""

import time
from collections.abc import Iterable

from stepfeed.errors import StoreError
from stepfeed.stores.bigtable.layout import (
    EXAMPLE,
    LAST_GAME,
    MOVE,
    ROWS_PER_GAME,
    game_prefix,
    move_key,
    read_counts_of,
)
from stepfeed.stores.bigtable.ledger import Ledger, rolled_back
from stepfeed.stores.bigtable.table import Cell, ColumnId, Row, Span, Table

_STAND_IN = ColumnId("metadata", "stepfeed_stand_in")
_NEIGHBOURS = 8  # games on each side that may stand in for one with no move at all
_POLL = 0.1


class Moves:
    def __init__(self, table: Table, ledger: Ledger) -> None:
        self._table = table
        self._ledger = ledger
        self.holes: set[int] = set()  # rows

    def read(self, rows: Iterable[int]) -> dict[int, bytes]:
        """Return each row's serialized example."""
        keys = {row: move_key(row) for row in rows}
        found = self._fetch(keys.values())
        if absent := [row for row, key in keys.items() if key not in found]:
            found |= self._await(absent)
            absent = [row for row in absent if keys[row] not in found]
            filled = self._table.side_by_side(self._fill, absent)
            found |= {keys[row]: cells for row, cells in zip(absent, filled, strict=True)}

        stand_ins = {
            row: found[key][_STAND_IN.name].value
            for row, key in keys.items()
            if _STAND_IN.name in found[key]
        }
        self._record(stand_ins.keys() - self.holes)
        found |= self._table.read(set(stand_ins.values()) - found.keys(), [EXAMPLE])
        examples = {}
        for row, key in (keys | stand_ins).items():
            if (cell := found.get(key, {}).get(EXAMPLE.name)) is None:
                raise rolled_back(self._table, f"its row {key.decode('latin-1')!r} is gone")
            examples[row] = cell.value
        return examples

    def recall_holes(self, first: int, stop: int) -> None:
        """Learn of the holes that other processes have met in games [first, stop)."""
        self.holes |= {int(key[-15:]) for key in self._table.scan([_hole_span(first, stop)])}

    def forget_holes(self, since: int) -> None:
        keys = self._table.scan([_hole_span(since, LAST_GAME)])
        self._table.write({key: {} for key in keys}, replace=True)

    def _fetch(self, keys: Iterable[bytes]) -> dict[bytes, Row]:
        return self._table.read(keys, [EXAMPLE, _STAND_IN])

    def _await(self, rows: list[int]) -> dict[bytes, Row]:
        """Check that absent rows should exist, and wait for those of games still being written."""
        address = self._table.address
        settled = {game: self._ledger.count_of(game) for game in {_game(row) for row in rows}}
        counts = read_counts_of(self._table, settled)
        for row in rows:
            game, move = divmod(row, ROWS_PER_GAME)
            count = settled[game] or counts.get(game)
            if count is None or move >= count.moves:
                raise StoreError(
                    f"{address} has no move {move:,} of game {game:,} (row {row}): its rows are "
                    "not consecutive, so give the source a window, or take them from episode_rows"
                )
            if game not in counts and game < (oldest := self._ledger.first_kept()):
                raise StoreError(
                    f"game {game:,} of {address} was deleted, and the oldest is now {oldest:,}: "
                    f"set the window's start to {oldest} or later, and delete only behind it"
                )
            if game not in counts or counts[game].moves != count.moves:
                raise rolled_back(self._table, f"game {game:,} is gone or written anew")
        newest = max(count.written for count in counts.values()) / 1000
        deadline = 0 if address.archive else min(newest, time.time()) + address.grace
        found: dict[bytes, Row] = {}
        while len(found) < len(rows) and time.time() < deadline:
            time.sleep(_POLL)
            found |= self._fetch(set(map(move_key, rows)) - found.keys())
        return found

    def _fill(self, row: int) -> Row:
        key, stand_in = move_key(row), self._choose_stand_in(row)
        if self._table.address.archive:
            return {_STAND_IN.name: Cell(stand_in, 0)}
        self._table.write_once(key, _STAND_IN, stand_in, unless=[EXAMPLE])
        return self._fetch([key]).get(key, {})

    def _choose_stand_in(self, row: int) -> bytes:
        game = _game(row)
        before, after = max(game - _NEIGHBOURS, 0), game + 1 + _NEIGHBOURS
        for first, stop in ((game, game + 1), (before, game), (game + 1, after)):
            if keys := list(self._table.scan([(game_prefix(first), game_prefix(stop))], [EXAMPLE])):
                return keys[row % len(keys)]
        raise StoreError(
            f"{self._table.address} has a count for game {game:,}, but no move of it or of its "
            "neighbours: restore them, or set the window's start past them"
        )

    def _record(self, holes: set[int]) -> None:
        if holes and not self._table.address.archive:
            self._table.write(
                {_hole_key(row): {MOVE: b"%d" % (row % ROWS_PER_GAME)} for row in holes}
            )
        self.holes |= holes


def _game(row: int) -> int:
    return row // ROWS_PER_GAME


def _hole_key(row: int) -> bytes:
    return b"stepfeed_holes_%015d" % row


def _hole_span(first: int, stop: int) -> Span:
    return _hole_key(first * ROWS_PER_GAME), _hole_key(stop * ROWS_PER_GAME)
