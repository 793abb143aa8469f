"""Turns a planner's numbered bins into each rank's list of micro-batches."""

import numpy as np

from stepfeed._jit import kernel
from stepfeed._types import Ints


@kernel
def rank_order(
    bins: Ints, sizes: Ints, packed: bool, ranks: int, slots: int
) -> tuple[Ints, Ints, Ints]:
    """Given each sample's bin and size, list the micro-batches rank by rank, and slot by slot.

    Returns their samples end to end, the edges between them, and for each the total size of its
    samples if packed, else the largest.

    Planners put a slot's heavier bins first. Every other slot is reversed, so that no rank
    always has the heaviest: that matters under DDP, where ranks meet only at the end of the step.
    """
    number_of = np.empty(ranks * slots, np.int64)
    edges = np.empty(ranks * slots + 1, np.int64)
    combined = np.empty(ranks * slots, np.int64)
    for slot in range(slots):
        for position in range(ranks):
            number = (ranks - 1 - position if slot % 2 else position) * slots + slot
            number_of[slot * ranks + position], edges[number], combined[number] = number, 0, 0
    for sample in range(len(bins)):
        number, size = number_of[bins[sample]], sizes[sample]
        edges[number] += 1
        combined[number] = combined[number] + size if packed else max(combined[number], size)
    for number in range(1, ranks * slots):
        edges[number] += edges[number - 1]
    edges[ranks * slots] = len(bins)
    order = np.empty(len(bins), np.int64)
    for sample in range(len(bins) - 1, -1, -1):
        number = number_of[bins[sample]]
        edges[number] -= 1
        order[edges[number]] = sample
    return order, edges, combined
