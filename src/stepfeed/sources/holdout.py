"""Which rows are held out. Runs depend on this rule, so it never changes.

Each row has a random fraction of its own, and is held out if that is below `holdout`. So a larger
`holdout` holds all that a smaller one does. Binary digit k of row r's fraction is bit `r % 64` of
`random_word(KEY, r // 64 * 64 + k)`, which decides 64 rows in about 8 words.
"""

import numpy as np
from numpy.typing import NDArray

from stepfeed._jit import kernel, kernel_helper
from stepfeed._random import derive_key, random_word
from stepfeed._types import Ints

KEY = np.uint64(derive_key("holdout"))


def threshold_of(fraction: float) -> np.uint64:
    return np.uint64(int(fraction * 2**64))


def is_held_out(rows: Ints, fraction: float) -> NDArray[np.bool_]:
    """
    >>> np.flatnonzero(is_held_out(np.arange(50), 0.1)).tolist()
    [16, 17, 18, 32, 37]
    """
    return _are_held(np.ascontiguousarray(rows, np.int64), threshold_of(fraction))


@kernel_helper
def held_word(index: int, threshold: np.uint64) -> np.uint64:
    """Return a bit for each of the rows from `64 * index` on."""
    held, undecided = np.uint64(0), ~np.uint64(0)
    for digit in range(64):
        digits = random_word(KEY, np.uint64(64 * index + digit))
        if (threshold >> np.uint64(63 - digit)) & np.uint64(1):
            held |= undecided & ~digits
            undecided &= digits
        else:
            undecided &= ~digits
        if not undecided:
            break
    return held


@kernel
def _are_held(rows: Ints, threshold: np.uint64) -> NDArray[np.bool_]:
    held, index, word = np.empty(len(rows), np.bool_), -1, np.uint64(0)
    for at in range(len(rows)):
        if rows[at] >> 6 != index:
            index = rows[at] >> 6
            word = held_word(index, threshold)
        held[at] = (word >> np.uint64(rows[at] & 63)) & np.uint64(1)
    return held
