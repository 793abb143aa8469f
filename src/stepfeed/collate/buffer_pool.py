"""Memory for batches, used again once nothing refers to it.

The allocator hands large blocks back to the system, and fresh pages cost a fifth of a feed's time.
"""

import weakref
from collections import deque
from contextlib import suppress

import numpy as np

from stepfeed._types import Ints

_SMALLEST = 2**16  # numbers; the allocator keeps smaller blocks by itself
_free: deque[Ints] = deque(maxlen=2)


def empty(size: int) -> Ints:
    """Like `np.empty(size, np.int64)`."""
    if size < _SMALLEST:
        return np.empty(size, np.int64)
    block = None
    with suppress(IndexError):  # asking first would race with other threads
        block = _free.pop()
    if block is None or not size <= len(block) <= 2 * size:
        block = np.empty(size + size // 8, np.int64)
    # Every view and tensor of `array` keeps `array` itself alive, since it is no view of an array.
    array = np.frombuffer(block.data, np.int64, size)
    weakref.finalize(array, _free.append, block).atexit = False
    return array
