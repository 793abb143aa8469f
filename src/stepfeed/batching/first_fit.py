"""First-fit decreasing with backtracking: as few bins as can be found, one bin at a time."""

import numpy as np

from stepfeed._jit import kernel, kernel_helper
from stepfeed._types import Ints


@kernel
def first_fit_decreasing(
    sizes: Ints, counts: Ints, capacity: int, max_count: int, retries: int
) -> Ints:
    """Return a bin for each item. Items come largest first, and each fits an empty bin.

    A bin holds items of total size `capacity` and total count `max_count`. It takes the largest
    item left, and then again and again the largest that fits. While that leaves space, it
    backtracks up to `retries` times for a fuller choice.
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
        size_left, count_left, depth = capacity, max_count, 0
        least_left, best_depth, settled = capacity + 1, 0, 0
        for _ in range(retries + 1):
            while item < items and counts[item] <= count_left:
                trial[depth] = item
                size_left, count_left = size_left - sizes[item], count_left - counts[item]
                depth += 1
                item = _next_free(skip, _first_within(sizes, item + 1, size_left))
            if size_left < least_left:
                for index in range(settled, depth):
                    best[index] = trial[index]
                least_left, best_depth, settled = size_left, depth, depth
            if least_left == 0 or depth == 1:
                break
            depth -= 1
            dropped = trial[depth]
            size_left, count_left = size_left + sizes[dropped], count_left + counts[dropped]
            settled = min(settled, depth)
            item = _next_free(skip, _first_within(sizes, dropped + 1, sizes[dropped] - 1))
        for index in range(best_depth):
            bins[best[index]] = bin_number
            skip[best[index]] += 1
        bin_number += 1
        item = _next_free(skip, best[0])
    return bins


@kernel_helper
def _first_within(sizes: Ints, low: int, size_left: int) -> int:
    """Return the first item from `low` on that is no larger than `size_left`."""
    high = len(sizes)
    if low == high or sizes[low] <= size_left:
        return low
    while low < high:
        middle = (low + high) >> 1
        if sizes[middle] > size_left:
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
