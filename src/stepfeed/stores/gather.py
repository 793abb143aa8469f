"""Kernels that find and copy rows of tokens across many shards.

Shards are given by address, in a table, so that one compiled signature serves any number of
them and any integer type. Every row is checked against its shard's bounds before it is read.
"""

import numpy as np

from stepfeed._jit import kernel
from stepfeed._types import IGNORED, Ints
from stepfeed.stores.intrinsics import load, prefetch, store

# The table has a row for each shard. An array takes two columns, its address and then its type;
# address 0 means that the shard has no such array.
READY, TOKEN_COUNT, OFFSET_SHIFT = 0, 1, 2
TOKENS, OFFSETS, LENGTHS, LABELS, TARGETS = 3, 5, 7, 9, 11
TABLE_WIDTH = 13
# A type is its size in bytes, negative when it is signed.
UINT8, UINT16, UINT32, INT8, INT16, INT32 = 1, 2, 4, -1, -2, -4
# A place says where a row is.
SHARD, BEGIN, LENGTH = 0, 1, 2

_LOOK_AHEAD = 8  # rows; a shuffled row is a cache miss, and this many can be under way at once


@kernel
def _load_count(address: int, kind: int, index: int) -> int:
    value: int = load(address, index, np.int32) if kind == INT32 else load(address, index, np.int64)
    return value


@kernel
def _widen(source: int, kind: int, first: int, count: int, out: np.int64) -> None:
    """Copy `count` integers from `source[first]` on, to int64 at the address `out`."""
    if kind == UINT16:
        for index in range(count):
            store(out, index, load(source, first + index, np.uint16))
    elif kind == INT32:
        for index in range(count):
            store(out, index, load(source, first + index, np.int32))
    elif kind == UINT8:
        for index in range(count):
            store(out, index, load(source, first + index, np.uint8))
    elif kind == UINT32:
        for index in range(count):
            store(out, index, load(source, first + index, np.uint32))
    elif kind == INT16:
        for index in range(count):
            store(out, index, load(source, first + index, np.int16))
    elif kind == INT8:
        for index in range(count):
            store(out, index, load(source, first + index, np.int8))
    else:
        for index in range(count):
            store(out, index, load(source, first + index, np.int64))


@kernel
def find_shards(first_rows: Ints, table: Ints, rows: Ints, places: Ints) -> int:
    """Fill in each row's shard, or -1 if there is no such row. Return how many are not ready."""
    waiting = 0
    for position in range(len(rows)):
        row, shard, span = rows[position], 0, len(table)
        while span > 1:  # a binary search with no branch to mispredict
            half = span >> 1
            shard += half * (first_rows[shard + half] <= row)
            span -= half
        exists = 0 <= row < first_rows[-1]
        places[position, SHARD] = shard if exists else -1
        waiting += not (exists and table[shard, READY])
    return waiting


@kernel
def locate_rows(first_rows: Ints, table: Ints, rows: Ints, places: Ints) -> int:
    """Fill in the rest of each place. Return the position of a damaged row, or else the end."""
    for position in range(len(rows)):
        ahead = min(position + _LOOK_AHEAD, len(rows) - 1)
        shard = places[ahead, SHARD]
        for column in (OFFSETS, LENGTHS):
            size = abs(table[shard, column + 1])
            prefetch(table[shard, column] + size * (rows[ahead] - first_rows[shard]))

        shard = places[position, SHARD]
        row = rows[position] - first_rows[shard]
        offsets, kind = table[shard, OFFSETS], table[shard, OFFSETS + 1]
        begin = _load_count(offsets, kind, row)
        if table[shard, LENGTHS]:  # offsets count bytes, and must agree with the lengths
            length = _load_count(table[shard, LENGTHS], table[shard, LENGTHS + 1], row)
            shift = table[shard, OFFSET_SHIFT]
            is_last = rows[position] + 1 == first_rows[shard + 1]
            if not is_last and _load_count(offsets, kind, row + 1) - begin != length << shift:
                return position
            begin >>= shift
        else:
            length = _load_count(offsets, kind, row + 1) - begin
        if begin < 0 or not 0 <= length <= table[shard, TOKEN_COUNT] - begin:
            return position
        places[position, BEGIN] = begin
        places[position, LENGTH] = length
    return len(rows)


@kernel
def copy_rows(
    table: Ints, places: Ints, starts: Ints, stops: Ints, offsets: Ints, ids: Ints, labels: Ints
) -> int:
    """Copy [start, stop) of each place to its offset. Stops at a span that does not fit."""
    room = min(len(ids), len(labels))
    ids_address, labels_address = np.int64(ids.ctypes.data), np.int64(labels.ctypes.data)
    for position in range(len(places)):
        ahead = min(position + _LOOK_AHEAD, len(places) - 1)
        shard, first = places[ahead, SHARD], places[ahead, BEGIN] + starts[ahead]
        for line in (0, 64, 128):
            prefetch(table[shard, TOKENS] + abs(table[shard, TOKENS + 1]) * first + line)

        start, stop, offset = starts[position], stops[position], offsets[position]
        count = stop - start
        if not (0 <= start <= stop <= places[position, LENGTH] and 0 <= offset <= room - count):
            return position
        shard, first = places[position, SHARD], places[position, BEGIN] + start
        column = LABELS if table[shard, LABELS] else TOKENS
        for source, out in ((TOKENS, ids_address), (column, labels_address)):
            _widen(table[shard, source], table[shard, source + 1], first, count, out + 8 * offset)
    return len(places)


@kernel
def count_labels(
    first_rows: Ints, table: Ints, rows: Ints, places: Ints, starts: Ints, stops: Ints
) -> Ints:
    """Return the loss terms of [start, stop) of each place: its labels after the first."""
    counts = np.empty_like(rows)
    for position in range(len(places)):
        shard, length = places[position, SHARD], places[position, LENGTH]
        start, stop = max(starts[position], 0), min(stops[position], length)
        count = max(stop - start - 1, 0)
        if table[shard, TARGETS] and stop - start == length:
            row = rows[position] - first_rows[shard]
            count = _load_count(table[shard, TARGETS], table[shard, TARGETS + 1], row)
        elif table[shard, LABELS]:
            labels = np.empty(count, np.int64)
            first, out = places[position, BEGIN] + start + 1, np.int64(labels.ctypes.data)
            _widen(table[shard, LABELS], table[shard, LABELS + 1], first, count, out)
            for label in labels:
                count -= label == IGNORED
        counts[position] = count
    return counts


def index_spans(first_rows: Ints, table: Ints, rows: Ints, places: Ints) -> tuple[Ints, Ints]:
    """Return the addresses and sizes of what `locate_rows` will read."""
    shards = places[:, SHARD]
    return _spans(table, shards, (OFFSETS, LENGTHS), rows - first_rows[shards], 2)


def token_spans(table: Ints, places: Ints, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """Return the addresses and sizes of what `copy_rows` will read."""
    firsts = places[:, BEGIN] + starts
    return _spans(table, places[:, SHARD], (TOKENS, LABELS), firsts, stops - starts)


def _spans(
    table: Ints, shards: Ints, columns: tuple[int, int], firsts: Ints, counts: Ints | int
) -> tuple[Ints, Ints]:
    arrays = np.array(columns)[:, None]
    item_sizes = np.abs(table[shards, arrays + 1])
    return (table[shards, arrays] + item_sizes * firsts).ravel(), (item_sizes * counts).ravel()
