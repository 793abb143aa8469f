"""Longest processing time first (LPT): each item goes to the lightest bin of its slot.

Items come largest first. Slot s is made of bins [s * ranks, (s + 1) * ranks). A bin holds items of
total size `capacity` and total count `max_count`, and its load is the sum of its items' costs.
"""

import numpy as np

from stepfeed._jit import kernel
from stepfeed._types import Floats, Ints

_CLOSED = 2**62  # the key of a bin that could not take an item
_ONE = np.uint64(1)


@kernel
def longest_first(
    bins: Ints,
    by_slot: Ints,
    slot_edges: Ints,
    to_beat: Floats,
    costs: Floats,
    sizes: Ints,
    counts: Ints,
    capacity: int,
    max_count: int,
    ranks: int,
) -> int:
    """Assign each slot's items afresh, each to the lightest bin. Return how many slots changed.

    A slot changes only if the new bins are within the limits and all lighter than `to_beat`.
    """
    # A tournament tree finds the lightest bin without a branch. A key is a load in whole units,
    # with the bin's rank in its low bits.
    leaves = 1
    while leaves < ranks:
        leaves *= 2
    total = 1.0
    for item in range(len(costs)):
        total += costs[item]
    units = _CLOSED // (2 * leaves) / total
    keys = np.empty(2 * leaves, np.int64)
    size_left = np.empty(ranks, np.int64)
    count_left = np.empty(ranks, np.int64)
    trial = np.empty(len(bins), np.int64)
    changed = 0
    for slot in range(len(to_beat)):
        for rank in range(leaves):
            keys[leaves + rank] = rank if rank < ranks else _CLOSED
        for node in range(leaves - 1, 0, -1):
            keys[node] = keys[2 * node]
        for rank in range(ranks):
            size_left[rank], count_left[rank] = capacity, max_count
        position, stop = slot_edges[slot], slot_edges[slot + 1]
        limit, key = to_beat[slot] * units * leaves, keys[1]
        while position < stop and key < _CLOSED:
            item, rank = by_slot[position], key & (leaves - 1)
            key += (int(costs[item] * units) + 1) * leaves  # + 1 spreads items of no cost
            if key >= limit:
                break
            if sizes[item] <= size_left[rank] and counts[item] <= count_left[rank]:
                size_left[rank] -= sizes[item]
                count_left[rank] -= counts[item]
                trial[position] = rank
                position += 1
            else:
                key = _CLOSED
            path = np.uint64(leaves + rank)  # unsigned, to skip the checks for negative indices
            while path > _ONE:
                keys[path] = key
                key = min(key, keys[path ^ _ONE])
                path >>= _ONE
        if position == stop:
            changed += 1
            for position in range(slot_edges[slot], stop):
                bins[by_slot[position]] = slot * ranks + trial[position]
    return changed
