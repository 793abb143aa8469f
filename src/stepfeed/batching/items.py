"""What the planners place: single samples, or groups that share a micro-batch."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from stepfeed._jit import kernel
from stepfeed._types import Floats, Ints
from stepfeed.batching.layout import UNLIMITED, Layout

NEAR_ENOUGH = 1.003  # lock-step time over its lower bound


class Items(NamedTuple):
    """Largest first. Packed, an item's size and cost are its total; padded, those of one row."""

    sizes: Ints
    costs: Floats
    counts: Ints  # of samples


def stable_order(keys: Ints, limit: int) -> Ints:
    """Return the stable order of keys in [0, limit]. NumPy sorts 16-bit keys in linear time."""
    return (keys.astype(np.uint16) if limit < 2**16 else keys).argsort(kind="stable")


def slots_for(bins: int, layout: Layout, ranks: int) -> int:
    """Return the fewest slots that the layout allows for so many micro-batches."""
    return -(-bins // (ranks * layout.count_multiple)) * layout.count_multiple


def packed_bins_bound(items: Items, layout: Layout) -> int:
    """No packing has fewer bins than this."""
    sizes, capacity = items.sizes, min(layout.longest, UNLIMITED)
    over_half = len(sizes) - int(sizes[::-1].searchsorted(capacity // 2, "right"))
    by_count = -(-int(items.counts.sum()) // layout.max_samples) if layout.max_samples else 1
    return max(-(-int(sizes.sum()) // capacity), over_half, by_count)


@kernel
def count_runs(reach: Ints) -> int:
    """Return the fewest runs that cover the items, if a run from i may stop at `reach[i]`."""
    runs = start = 0
    while start < len(reach):
        runs, start = runs + 1, reach[start]
    return runs


def without_empty_bins(bins: Ints, count: int) -> Ints:
    """For a pipeline, give each empty bin one of the smallest items that share a bin."""
    empty = np.flatnonzero(np.bincount(bins, minlength=count) == 0)
    if len(empty):
        order = stable_order(bins, count)
        in_order = bins[order]
        movable = np.zeros(len(bins), bool)
        movable[order[1:]] = in_order[1:] == in_order[:-1]
        moved = np.flatnonzero(movable)[-len(empty) :]
        bins[moved] = empty[: len(moved)]
    return bins


def heaviest_first(bins: Ints, loads: Floats) -> Ints:
    """Renumber the bins by falling load, which puts bins of like load in the same slot."""
    numbers = np.empty(len(loads), np.int64)
    numbers[(-loads).argsort(kind="stable")] = np.arange(len(loads))
    return numbers[bins]


def quickest(tries: Iterable[tuple[Ints, float]], total: float, largest: float, ranks: int) -> Ints:
    """Return the bins of the quickest packing, and stop trying at one that is near enough.

    The items cost `total` together, and `largest` at most.
    """
    share = total / ranks + 0.5  # whole tokens seldom divide evenly
    near_enough, tried = NEAR_ENOUGH * max(share, largest), []
    for bins, time in tries:
        tried.append((bins, time))
        if time <= near_enough:
            break
    return min(tried, key=lambda each: each[1])[0]
