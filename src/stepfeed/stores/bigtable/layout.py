"""Minigo's layout: the keys and cells of games, of their counts and of the table's state."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from stepfeed.errors import DataError, StoreError
from stepfeed.stores.bigtable.table import Cell, ColumnId, Row, Span, Table

FAMILIES = ("metadata", "tfexample")
EXAMPLE = ColumnId("tfexample", "example")
MOVE = ColumnId("metadata", "move")
MOVE_COUNT = ColumnId("metadata", "move_count")

STATE = b"table_state"
COUNTER = ColumnId("metadata", "game_counter")
WATERMARK = ColumnId("metadata", "wait_for_game_number")
# Cells of our own, which Minigo never looks at.
IDENTITY = ColumnId("metadata", "stepfeed_id")
SCHEMA = ColumnId("metadata", "stepfeed_columns")
FINAL_COUNT = ColumnId("metadata", "stepfeed_finished")

# A row's number is game * ROWS_PER_GAME + move, so it needs no count of any earlier game.
ROWS_PER_GAME = 100_000
LAST_GAME = 10**10 - 1

_COUNT_KEY = re.compile(rb"ct_(\d{10})_(\d+)")


def move_key(row: int) -> bytes:
    return b"g_%010d_m_%03d" % divmod(row, ROWS_PER_GAME)


def game_prefix(game: int) -> bytes:
    return b"g_%010d_" % game


def count_key(game: int, moves: int) -> bytes:
    return b"ct_%010d_%d" % (game, moves)


def encode_number(number: int) -> bytes:
    return number.to_bytes(8, "big", signed=True)


class Counter(NamedTuple):
    game: int  # the last number that a live writer took; the importer stops one short of it
    written: int


class State(NamedTuple):
    counter: Counter | None
    watermark: int
    final_count: int | None
    identity: bytes | None
    schema: bytes | None


def read_state(table: Table) -> State:
    row = table.read([STATE], [COUNTER, WATERMARK, FINAL_COUNT, IDENTITY, SCHEMA]).get(STATE, {})
    absent = Cell(b"", 0)

    def value(column: ColumnId) -> bytes | None:
        return row.get(column.name, absent).value or None

    def number(column: ColumnId) -> int | None:
        if (found := value(column)) and len(found) != 8:
            raise StoreError(
                f"{table.address} has {found!r:.40} as its {column.name}: "
                "write it as 8 bytes, big-endian"
            )
        return int.from_bytes(found, "big", signed=True) if found else None

    counter = number(COUNTER)
    return State(
        counter=None if counter is None else Counter(counter, row[COUNTER.name].written),
        watermark=number(WATERMARK) or 0,
        final_count=number(FINAL_COUNT),
        identity=value(IDENTITY),
        schema=value(SCHEMA),
    )


def read_counter(table: Table) -> Counter:
    return counter_of(table, read_state(table))


def counter_of(table: Table, state: State, guess: int = 0) -> Counter:
    """Return the counter. The newest game stands in for it in a table that has none."""
    return state.counter or find_newest(table, guess) or Counter(0, 0)


def find_newest(table: Table, guess: int = 0) -> Counter | None:
    """Search for the last game that has a count, in a few requests, as scans only run forwards."""
    found = _first_count(table, guess) or _first_count(table, 0)
    if not found:
        return None
    stride = 1
    while later := _first_count(table, max(found) + stride):
        found, stride = later, stride * 2
    while stride := stride // 2:
        found = _first_count(table, max(found) + stride) or found
    ((game, count),) = found.items()
    return Counter(game, count.written)


def find_oldest(table: Table) -> int:
    """Return the first game that has a count. Any before it were deleted, or never written."""
    return min(_first_count(table, 0), default=0)


class Count(NamedTuple):
    moves: int
    written: int  # tells a game from another that took its number after a rollback


def read_counts(table: Table, spans: Iterable[tuple[int, int]]) -> dict[int, Count]:
    """Return the count of each game in the spans [first, stop) that has one now."""
    return _parse_counts(table, table.scan([_count_span(*span) for span in spans], [MOVE_COUNT]))


def read_counts_of(table: Table, games: Iterable[int]) -> dict[int, Count]:
    games = set(games)
    firsts = sorted(game for game in games if game - 1 not in games)
    stops = sorted(game + 1 for game in games if game + 1 not in games)
    return read_counts(table, zip(firsts, stops, strict=True))


def _first_count(table: Table, since: int) -> dict[int, Count]:
    if since >= LAST_GAME:
        return {}
    return _parse_counts(table, table.head(_count_span(since, LAST_GAME), 1, [MOVE_COUNT]))


def _count_span(first: int, stop: int) -> Span:
    return b"ct_%010d_" % first, b"ct_%010d_" % stop


def _parse_counts(table: Table, rows: Mapping[bytes, Row]) -> dict[int, Count]:
    counts: dict[int, Count] = {}
    for key, row in rows.items():
        if match := _COUNT_KEY.fullmatch(key):
            game, count = int(match[1]), Count(int(match[2]), row[MOVE_COUNT.name].written)
            check_moves(count.moves, f"game {game:,} of {table.address}")
            if game not in counts or count.written > counts[game].written:
                counts[game] = count
    return counts


def check_moves(moves: int, what: str) -> None:
    if moves > ROWS_PER_GAME:
        raise DataError(f"{what} has {moves:,} moves, over {ROWS_PER_GAME:,}: write it in parts")
