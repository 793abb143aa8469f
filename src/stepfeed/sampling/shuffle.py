"""A Feistel permutation: a keyed shuffle computed from position, with no buffer or table."""

import math

import numpy as np

from stepfeed._jit import kernel, kernel_helper
from stepfeed._random import random_word
from stepfeed._types import Ints

# On few items a Feistel network is visibly uneven, so those are shuffled whole.
_SHUFFLED_WHOLE = 256
_DOUBLE_ROUNDS = 3


def shuffled(key: int, length: int, position: int, count: int) -> Ints:
    """Return `count` items from `position` on, of endless epochs over range(length).

    Each epoch holds every item once, in an order of its own.

    >>> shuffled(key=7, length=4, position=0, count=8).reshape(2, 4)
    array([[0, 2, 3, 1],
           [0, 1, 2, 3]])
    """
    items = np.empty(count, np.int64)
    _shuffle(np.uint64(key), length, math.isqrt(length - 1) + 1, position, items)
    return items


def shuffled_at(key: int, length: int, epoch: int, places: Ints) -> Ints:
    """Return the items that `shuffled` gives at some places of one epoch.

    >>> shuffled_at(key=7, length=4, epoch=0, places=np.array([3, 1]))
    array([1, 2])
    """
    if length <= _SHUFFLED_WHOLE:
        return shuffled(key, length, epoch * length, length)[places]
    items = np.array(places, np.int64)
    _shuffle_at(np.uint64(key), length, math.isqrt(length - 1) + 1, epoch, items)
    return items


@kernel
def _shuffle_at(key: np.uint64, length: int, height: int, epoch: int, items: Ints) -> None:
    _permute(random_word(key, np.uint64(epoch)), items, np.empty_like(items), length, height)


@kernel
def _shuffle(key: np.uint64, length: int, height: int, position: int, items: Ints) -> None:
    permutation, columns = np.empty(_SHUFFLED_WHOLE, np.int64), np.empty_like(items)
    done = 0
    while done < len(items):
        epoch, first = divmod(position + done, length)
        epoch_key = random_word(key, np.uint64(epoch))
        part = items[done : done + length - first]
        done += len(part)
        if length <= _SHUFFLED_WHOLE:
            for item in range(length):  # Fisher-Yates, inside out
                other = _below(random_word(epoch_key, np.uint64(item)), item + 1)
                permutation[item] = permutation[other]
                permutation[other] = item
            for i in range(len(part)):
                part[i] = permutation[first + i]
            continue
        for i in range(len(part)):
            part[i] = first + i
        _permute(epoch_key, part, columns, length, height)


@kernel_helper
def _permute(key: np.uint64, items: Ints, columns: Ints, length: int, height: int) -> None:
    width = (length + height - 1) // height
    _feistel(key, items, columns, height, width)
    for i in range(len(items)):
        while items[i] >= length:  # cycle walking, out of the grid's few extra cells
            _feistel(key, items[i : i + 1], columns, height, width)


@kernel_helper
def _feistel(key: np.uint64, cells: Ints, columns: Ints, height: int, width: int) -> None:
    """A Feistel network on the cells of a grid, in place. `columns` is scratch space.

    Each round is a loop of its own, so that the processor overlaps the work on many cells.
    """
    rows = cells
    for i in range(len(cells)):
        rows[i], columns[i] = divmod(cells[i], width)
    for round_number in range(2 * _DOUBLE_ROUNDS):
        moved, fixed, size = (columns, rows, width) if round_number % 2 else (rows, columns, height)
        for i in range(len(cells)):
            value = moved[i] + _below(
                random_word(key, np.uint64(fixed[i] * 8 + round_number)), size
            )
            moved[i] = value - size if value >= size else value
    for i in range(len(cells)):
        cells[i] = rows[i] * width + columns[i]


@kernel_helper
def _below(word: np.uint64, bound: int) -> int:
    """Scale a random word to range(bound), for a bound under 2^32."""
    return np.int64(((word >> np.uint64(32)) * np.uint64(bound)) >> np.uint64(32))  # type: ignore[return-value]
