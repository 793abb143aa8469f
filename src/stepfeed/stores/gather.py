"""Kernels that find and copy rows of tokens across many shards.

Shards are given by address, in a table, so that one compiled signature serves any number of
them and any integer type. Every row is checked against its shard's bounds before it is read.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from stepfeed._jit import kernel
from stepfeed._types import Ints

# The table has a row for each shard. An array takes two columns, its address and then its type;
# address 0 means that the shard has no such array.
READY, TOKEN_COUNT, OFFSET_SHIFT = 0, 1, 2
TOKENS, OFFSETS, LENGTHS, LABELS, TARGETS = 3, 5, 7, 9, 11
TABLE_WIDTH = 13
# A type is its size in bytes, negative when it is signed.
UINT8, UINT16, UINT32, INT8, INT16, INT32 = 1, 2, 4, -1, -2, -4
# A place says where a row is.
SHARD, BEGIN, LENGTH = 0, 1, 2

_IGNORED = -100


def _load_typed(typing_context: Any, address: Any, index: Any, dtype: Any) -> Any:
    item = dtype.dtype

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = builder.inttoptr(arguments[0], context.get_value_type(item).as_pointer())
        value = builder.load(builder.gep(array, [arguments[1]]), align=1)
        return context.cast(builder, value, item, types.int64)

    return types.int64(types.int64, types.int64, dtype), generate


# _load(address, index, dtype) is `array[index]` for the array at that address, aligned or not.
_load: Any = intrinsic(_load_typed)


@kernel
def _load_count(address: int, kind: int, index: int) -> int:
    value: int = (
        _load(address, index, np.int32) if kind == INT32 else _load(address, index, np.int64)
    )
    return value


@kernel
def _widen(address: int, kind: int, first: int, out: Ints) -> None:
    if kind == UINT16:
        for index in range(len(out)):
            out[index] = _load(address, first + index, np.uint16)
    elif kind == INT32:
        for index in range(len(out)):
            out[index] = _load(address, first + index, np.int32)
    elif kind == UINT8:
        for index in range(len(out)):
            out[index] = _load(address, first + index, np.uint8)
    elif kind == UINT32:
        for index in range(len(out)):
            out[index] = _load(address, first + index, np.uint32)
    elif kind == INT16:
        for index in range(len(out)):
            out[index] = _load(address, first + index, np.int16)
    elif kind == INT8:
        for index in range(len(out)):
            out[index] = _load(address, first + index, np.int8)
    else:
        for index in range(len(out)):
            out[index] = _load(address, first + index, np.int64)


@kernel
def locate_rows(first_rows: Ints, table: Ints, rows: Ints, places: Ints, done: int) -> int:
    """Fill `places` from position `done` on, and return the position where that stopped.

    It stops at a row that does not exist, whose shard is not ready, or that is damaged.
    """
    for position in range(done, len(rows)):
        row = rows[position]
        if not 0 <= row < first_rows[-1]:
            return position
        shard, span = 0, len(table)
        while span > 1:  # a binary search with no branch to mispredict
            half = span >> 1
            shard += half * (first_rows[shard + half] <= row)
            span -= half
        if not table[shard, READY]:
            return position
        row -= first_rows[shard]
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
        places[position, SHARD] = shard
        places[position, BEGIN] = begin
        places[position, LENGTH] = length
    return len(rows)


@kernel
def copy_rows(
    table: Ints, places: Ints, starts: Ints, stops: Ints, offsets: Ints, ids: Ints, labels: Ints
) -> int:
    """Copy [start, stop) of each place to its offset. Stops at a span that does not fit."""
    room = min(len(ids), len(labels))
    for position in range(len(places)):
        start, stop, offset = starts[position], stops[position], offsets[position]
        end = offset + stop - start
        if not (0 <= start <= stop <= places[position, LENGTH] and 0 <= offset <= end <= room):
            return position
        shard, first = places[position, SHARD], places[position, BEGIN] + start
        _widen(table[shard, TOKENS], table[shard, TOKENS + 1], first, ids[offset:end])
        column = LABELS if table[shard, LABELS] else TOKENS
        _widen(table[shard, column], table[shard, column + 1], first, labels[offset:end])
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
            first = places[position, BEGIN] + start + 1
            _widen(table[shard, LABELS], table[shard, LABELS + 1], first, labels)
            for label in labels:
                count -= label == _IGNORED
        counts[position] = count
    return counts
