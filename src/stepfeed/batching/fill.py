"""Bin packing: as few bins as can be found, one bin at a time."""

import numpy as np

from stepfeed._jit import kernel, kernel_helper
from stepfeed._types import Ints


@kernel
def fill_bins(sizes: Ints, counts: Ints, capacity: int, most: int, retries: int) -> Ints:
    """Return a bin for each item. Items come largest first, and each fits an empty bin.

    A bin holds items of total size `capacity` and total count `most`. It takes the largest item
    left, and then again and again the largest that fits: first-fit decreasing. While that leaves
    room, it backtracks up to `retries` times for a fuller choice.
    """
    items = len(sizes)
    bins = np.empty(items, np.int64)
    skip = np.empty(items + 1, np.int64)  # leads from any item to the next one without a bin
    for item in range(items + 1):
        skip[item] = item
    trial = np.empty(items, np.int64)
    best = np.empty(items, np.int64)
    bin_number = 0
    item = _next_free(skip, bin_number)
    while item < items:
        room, places, depth = capacity, most, 0
        best_room, best_depth, settled = capacity + 1, 0, 0
        for _ in range(retries + 1):
            while item < items and counts[item] <= places:
                trial[depth] = item
                room, places, depth = room - sizes[item], places - counts[item], depth + 1
                item = _next_free(skip, _first_within(sizes, item + 1, room))
            if room < best_room:
                for level in range(settled, depth):
                    best[level] = trial[level]
                best_room, best_depth, settled = room, depth, depth
            if best_room == 0 or depth == 1:
                break
            depth -= 1
            dropped = trial[depth]
            room, places, settled = (
                room + sizes[dropped],
                places + counts[dropped],
                min(settled, depth),
            )
            item = _next_free(skip, _first_within(sizes, dropped + 1, sizes[dropped] - 1))
        for level in range(best_depth):
            bins[best[level]] = bin_number
            skip[best[level]] += 1
        bin_number += 1
        item = _next_free(skip, best[0])
    return bins


@kernel_helper
def _first_within(sizes: Ints, low: int, room: int) -> int:
    """Return the first item from `low` on that is no larger than `room`."""
    high = len(sizes)
    if low == high or sizes[low] <= room:
        return low
    while low < high:
        middle = (low + high) >> 1
        if sizes[middle] > room:
            low = middle + 1
        else:
            high = middle
    return low


@kernel_helper
def _next_free(skip: Ints, item: int) -> int:
    while skip[item] != item:
        skip[item] = skip[skip[item]]
        item = skip[item]
    return item
