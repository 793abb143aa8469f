"""Longest first: each item goes to the lightest bin of its slot.

Items come largest first. Slot s is made of bins [s * ranks, (s + 1) * ranks). A bin holds items of
total size `capacity` and total count `most`, and its load is the sum of its items' costs.
"""

import numpy as np

from stepfeed._jit import kernel
from stepfeed._types import Floats, Ints


@kernel
def deal(
    bins: Ints,
    by_slot: Ints,
    slot_edges: Ints,
    to_beat: Floats,
    costs: Floats,
    sizes: Ints,
    counts: Ints,
    capacity: int,
    most: int,
    ranks: int,
) -> int:
    """Deal each slot's items afresh, each to the lightest bin. Return how many slots changed.

    A slot changes only if the new bins are within the limits and all lighter than `to_beat`.
    """
    trial = np.empty(len(bins), np.int64)
    heap = np.empty(ranks, np.int64)
    loads = np.empty(ranks, np.float64)  # in the heap's order
    room = np.empty(ranks, np.int64)
    places = np.empty(ranks, np.int64)
    changed = 0
    for slot in range(len(to_beat)):
        for rank in range(ranks):
            heap[rank], loads[rank], room[rank], places[rank] = rank, 0.0, capacity, most
        position, stop = slot_edges[slot], slot_edges[slot + 1]
        while position < stop and loads[0] + costs[by_slot[position]] < to_beat[slot]:
            item, rank = by_slot[position], heap[0]
            load = np.inf  # a bin that cannot take an item is closed
            if sizes[item] <= room[rank] and counts[item] <= places[rank]:
                room[rank] -= sizes[item]
                places[rank] -= counts[item]
                trial[position] = rank
                position += 1
                load = loads[0] + costs[item]
            parent, child = 0, 1
            while child < ranks:
                child += child + 1 < ranks and loads[child + 1] < loads[child]
                if loads[child] > load:
                    break
                heap[parent], loads[parent] = heap[child], loads[child]
                parent, child = child, 2 * child + 1
            heap[parent], loads[parent] = rank, load
        if position == stop:
            changed += 1
            for position in range(slot_edges[slot], stop):
                bins[by_slot[position]] = slot * ranks + trial[position]
    return changed
