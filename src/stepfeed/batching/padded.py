"""Plans padded micro-batches: runs of the samples sorted by width."""

from collections import defaultdict, deque

import numpy as np

from stepfeed._random import random_word
from stepfeed._types import Ints
from stepfeed.batching.beam import Rows, beam_search, cut, hill_climb
from stepfeed.batching.items import Items, count_runs, heaviest_first, slots_for
from stepfeed.batching.layout import Layout, most_rows
from stepfeed.batching.runs import compiled_cheapest_cuts

_CLIMBED_SLOTS = 4  # the rest have narrower rows, which fill any cost limit well
_DRAWS = random_word(np.uint64(0), np.arange(4 * 100, dtype=np.uint64)) / 2.0**64


def plan_padded(items: Items, layout: Layout, ranks: int) -> tuple[Ints, int]:
    """Return each item's bin, and the number of slots. Bin b is in slot b // ranks."""
    if np.count_nonzero(items.counts != items.counts[0]):
        rows, reach = _as_rows(items, layout)
        fewest = count_runs(reach)
        order, openers = _first_fit(rows.most, items.counts)
        if slots_for(len(set(openers)), layout, ranks) < slots_for(fewest, layout, ranks):
            regrouped = Items(items.sizes[openers], items.costs[openers], items.counts[order])
            bins, slots = _plan_runs(regrouped, layout, ranks)
            return bins[np.argsort(order)], slots
    return _plan_runs(items, layout, ranks)


def _plan_runs(items: Items, layout: Layout, ranks: int) -> tuple[Ints, int]:
    rows, reach = _as_rows(items, layout)
    fewest = count_runs(reach)
    slots = slots_for(fewest, layout, ranks)
    if layout.widths:  # a shape costs the same however few rows are used, so fill the wide ones
        cuts = cut(rows, np.full(slots, np.inf), ranks, ranks)
    elif ranks == 1 and slots == fewest:
        cuts = compiled_cheapest_cuts()(reach, rows.before, rows.costs)
    else:
        reserve = ranks if layout.count_multiple > 1 else 0  # a pipeline wants no idle slot
        limits = beam_search(rows, reach, slots, ranks, reserve)
        cuts = cut(rows, limits, ranks, reserve)
        if slots > 1 and ranks > 1:
            climbed = min(slots, _CLIMBED_SLOTS)
            hill_climb(rows, cuts[: climbed * ranks + 1], limits[:climbed], ranks, _DRAWS)

    starts, stops = cuts[:-1], cuts[1:]
    widest = np.minimum(starts, len(reach) - 1)
    used = rows.before[stops] - rows.before[starts]
    loads = rows.costs[widest] * (rows.most[widest] * (used > 0) if layout.widths else used)
    return heaviest_first(np.arange(len(starts)), loads).repeat(stops - starts), slots


def _as_rows(items: Items, layout: Layout) -> tuple[Rows, Ints]:
    """Return the rows, and the furthest that a run from each item can reach."""
    count = len(items.sizes)
    before, work = np.zeros(count + 1, np.int64), np.zeros(count + 1)
    items.counts.cumsum(out=before[1:])
    (items.costs * items.counts).cumsum(out=work[1:])
    total = int(before[-1])
    item_at = before if total == count else np.arange(count + 1).repeat(np.append(items.counts, 1))
    most = most_rows(layout, items.sizes)
    reach = item_at[np.minimum(before[:-1] + most, total)]
    return Rows(items.costs, most, before, item_at, work), reach


def _first_fit(most: Ints, counts: Ints) -> tuple[list[int], list[int]]:
    """Order groups of unequal counts so that later small ones fill the gaps in earlier bins.

    Returns the order and, for each group in it, the widest group of its bin.
    """
    waiting: defaultdict[int, deque[int]] = defaultdict(deque)
    for item, count in enumerate(counts.tolist()):
        waiting[count].append(item)
    order: list[int] = []
    openers: list[int] = []
    rows_left = opener = 0
    while len(order) < len(counts):
        heads = [(queue[0], count) for count, queue in waiting.items() if queue]
        fitting = [head for head in heads if head[1] <= rows_left]
        item, count = min(fitting or heads)
        if not fitting:
            rows_left, opener = int(most[item]), item
        rows_left -= count
        order.append(waiting[count].popleft())
        openers.append(opener)
    return order, openers
