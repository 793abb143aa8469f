"""Plans padded micro-batches whose samples have several sides, each padded to its own longest.

A micro-batch is a run of the samples in some order. No order suits every step, so a few are tried:
by each side, by their sum, and in strips, as in sort-tile-recursive packing.
"""

from collections.abc import Iterator
from math import isqrt

import numpy as np

from stepfeed._jit import kernel
from stepfeed._types import Ints
from stepfeed.batching.assign import Assignment
from stepfeed.batching.items import heaviest_first, slots_for
from stepfeed.batching.layout import UNLIMITED, Layout, most_rows


def assign_sides(widths: Ints, layout: Layout, ranks: int) -> Assignment:
    """`widths[sample, side]` are legal widths. A bin's count times their largest sum must fit."""
    budget = min(layout.max_tokens, len(widths) * int(widths.max(axis=0).sum()))
    plans = (_plan(widths, order, budget, layout, ranks) for order in _orders(widths, budget))
    return min(plans, key=lambda plan: (plan[0].slots, plan[1]))[0]


def _orders(widths: Ints, budget: int) -> Iterator[Ints]:
    totals = widths.sum(axis=1)
    yield np.argsort(-totals, kind="stable")
    strips = isqrt(int(totals.sum()) // budget) + 1
    for side in widths.T:
        yield (order := np.lexsort((-totals, -side)))
        strip = np.empty_like(order)
        strip[order] = (totals[order].cumsum() - 1) * strips // totals.sum()
        # Every other strip runs backwards, so that a bin across two holds like samples.
        yield np.lexsort((np.where(strip % 2, totals - side, side - totals), strip))


def _plan(
    widths: Ints, order: Ints, budget: int, layout: Layout, ranks: int
) -> tuple[Assignment, int]:
    """Return the fewest slots in this order, as even as can be, and their lock-step time."""
    ordered, most = widths[order], min(layout.max_samples or UNLIMITED, UNLIMITED)

    def runs_within(limit: int) -> int:
        return len(_runs(ordered, limit, most, 0)[1])

    slots = slots_for(runs_within(budget), layout, ranks)
    too_low, limit = 0, budget
    while limit - too_low > 1 and not layout.widths:  # a fixed shape is best filled
        if runs_within(middle := (too_low + limit) // 2) <= slots * ranks:
            limit = middle
        else:
            too_low = middle
    runs, run_widths = _runs(ordered, limit, most, slots * ranks)
    loads = run_widths * (most_rows(layout, run_widths) if layout.widths else np.bincount(runs))
    bins = np.empty_like(runs)
    bins[order] = heaviest_first(runs, loads.astype(np.float64))
    return Assignment(bins, slots), int(np.sort(loads)[::-ranks].sum())


@kernel
def _runs(widths: Ints, limit: int, most: int, fewest: int) -> tuple[Ints, Ints]:
    """Cut greedily, but into `fewest` runs or more. Return each sample's run, and their widths."""
    samples, sides = widths.shape
    runs, run_widths = np.empty(samples, np.int64), np.empty(samples, np.int64)
    largest = np.empty(sides, np.int64)
    run, count = -1, 0
    for sample in range(samples):
        width = 0
        for side in range(sides if count else 0):
            width += max(largest[side], widths[sample, side])
        is_full = count == most or (count + 1) * width > limit
        if count == 0 or is_full or samples - sample < fewest - run:
            run, count = run + 1, 0
        width = 0
        for side in range(sides):
            largest[side] = max(largest[side] if count else 0, widths[sample, side])
            width += largest[side]
        runs[sample], run_widths[run], count = run, width, count + 1
    return runs, run_widths[: run + 1]
