"""Plans packed micro-batches: bin packing for the fewest slots, then balancing inside each.

No one way to begin suits every step, so several are tried, each followed by local search, until
one comes near enough to the lower bound. Most steps stop at the first.
"""

from collections.abc import Iterator

import numpy as np

from stepfeed._types import Floats, Ints
from stepfeed.batching.deal import deal
from stepfeed.batching.fill import fill_bins
from stepfeed.batching.items import (
    Items,
    heaviest_first,
    packed_bins_bound,
    slots_for,
    stable_order,
)
from stepfeed.batching.layout import UNLIMITED, Layout, cost_of, width_for
from stepfeed.batching.level import level

_NEAR_ENOUGH = 1.003  # lock-step time over its lower bound
_RETRIES = 200  # for each bin, when first-fit is not enough
_EFFORT = 40  # comparisons for each item, in one local search
_LEAST_EFFORT = 50_000


def plan_packed(items: Items, layout: Layout, ranks: int) -> tuple[Ints, int]:
    """Return each item's bin, and the number of slots. Bin b is in slot b // ranks."""
    packer = _Packer(items, layout, ranks)
    slots = slots_for(packed_bins_bound(items, layout), layout, ranks)
    if slots * ranks == 1:
        return np.zeros(len(items.sizes), np.int64), 1
    if ranks == layout.count_multiple == 1:  # nothing waits for anything
        return packer.tight(slots)

    tight = None
    if (even := packer.even(slots)) is None:
        tight, slots = packer.tight(slots)
    share = float(items.costs.sum()) / ranks + 0.5  # whole tokens seldom divide evenly
    near_enough = _NEAR_ENOUGH * max(share, float(items.costs[0]))
    best, best_time = items.sizes, np.inf
    for start in packer.starts(slots, even, tight):
        bins, time = packer.levelled(start, slots)
        if time < best_time:
            best, best_time = bins, time
        if time <= near_enough:
            break
    return best, slots


class _Packer:
    def __init__(self, items: Items, layout: Layout, ranks: int) -> None:
        self.sizes, self.costs, self.counts = items
        self.layout, self.ranks = layout, ranks
        self.capacity = min(layout.longest, UNLIMITED)
        self.most = min(layout.max_samples or UNLIMITED, UNLIMITED)
        self.effort = _LEAST_EFFORT + _EFFORT * len(self.sizes)
        self.problem = (self.costs, self.sizes, self.counts, self.capacity, self.most)

    def even(self, slots: int) -> Ints | None:
        """Deal the items to all the bins, by cost or else by size, if they fit that way."""
        bins = self._dealt(slots, self.costs, self.capacity)
        return (
            self._dealt(slots, self.sizes.astype(np.float64), self.capacity)
            if bins is None
            else bins
        )

    def tight(self, bound: int) -> tuple[Ints, int]:
        """Pack the items into the fewest slots that can be found."""
        bins, slots = self._filled(self.capacity, 0)
        if slots > bound:
            fuller, fewer = self._filled(self.capacity, _RETRIES)
            if fewer < slots:
                bins, slots = fuller, fewer
        step = self.layout.count_multiple
        too_few, trial = bound - step, slots - step
        while too_few < trial:
            if (squeezed := self._squeezed(trial)) is None:
                too_few = trial
            else:
                bins, slots = squeezed, trial
            trial = (too_few + slots) // (2 * step) * step
        return bins, slots

    def starts(self, slots: int, even: Ints | None, tight: Ints | None) -> Iterator[Ints]:
        """Yield packings for the local search to begin from, the quickest to make first."""
        # Equal bins suit a step with room to spare, and full bins one without.
        if even is not None:
            yield even
        if tight is None:
            tight = self._filled_within(slots, self.capacity, 0)
        if tight is not None:
            yield self._redealt(self._without_empty_bins(tight, slots), slots)
        # First-fit puts long samples together; mixing them with short ones makes costs alike.
        if slots > 1 and (mixed := self._squeezed(slots)) is not None:
            level(mixed, 1, *self.problem, slots * self.ranks, 0.0, self.effort)
            yield mixed
        # With a few short samples a bin, only exact sums are even, and swaps do not find those.
        share = max(-(-int(self.sizes.sum()) // (slots * self.ranks)), int(self.sizes[0]))
        for capacity in (share, share + 1 + share // 200):
            exact = self._filled_within(slots, min(capacity, self.capacity), _RETRIES // 5)
            if exact is not None:
                yield self._without_empty_bins(exact, slots)
                break

    def levelled(self, bins: Ints, slots: int) -> tuple[Ints, float]:
        """Form slots from bins of like load and even each out. Return the lock-step time too."""
        ranks = self.ranks
        if slots > 1:
            bins = heaviest_first(bins, self._loads(bins, slots))
        time = level(bins, slots, *self.problem, ranks, 0.0, self.effort // slots)
        if self.layout.widths:  # the padding up to a fixed width takes time too
            tokens = np.bincount(bins, self.sizes, slots * ranks).astype(np.int64)
            loads = cost_of(self.layout, width_for(self.layout, tokens) - tokens)
            loads += self._loads(bins, slots)
            time = float(loads.reshape(slots, ranks).max(axis=1).sum())
        return bins, time

    def _loads(self, bins: Ints, slots: int) -> Floats:
        return np.asarray(np.bincount(bins, self.costs, slots * self.ranks), np.float64)

    def _redealt(self, bins: Ints, slots: int) -> Ints:
        """Form slots from bins of like load, and deal each slot afresh if that is better."""
        loads = self._loads(bins, slots)
        bins = heaviest_first(bins, loads)
        slot_of = bins // self.ranks
        by_slot = stable_order(slot_of, slots)
        edges = slot_of[by_slot].searchsorted(np.arange(slots + 1))
        deal(bins, by_slot, edges, np.sort(loads)[:: -self.ranks].copy(), *self.problem, self.ranks)
        return bins

    def _without_empty_bins(self, bins: Ints, slots: int) -> Ints:
        """For a pipeline, give each empty bin one of the smallest items that share a bin."""
        if self.layout.count_multiple == 1:
            return bins
        empty = np.flatnonzero(np.bincount(bins, minlength=slots * self.ranks) == 0)
        if len(empty):
            order = stable_order(bins, slots * self.ranks)
            in_order = bins[order]
            spare = np.zeros(len(bins), bool)
            spare[order[1:]] = in_order[1:] == in_order[:-1]
            moved = np.flatnonzero(spare)[-len(empty) :]
            bins[moved] = empty[: len(moved)]
        return bins

    def _filled(self, capacity: int, retries: int) -> tuple[Ints, int]:
        bins = fill_bins(self.sizes, self.counts, capacity, self.most, retries)
        return bins, slots_for(int(bins.max()) + 1, self.layout, self.ranks)

    def _filled_within(self, slots: int, capacity: int, retries: int) -> Ints | None:
        bins, needed = self._filled(capacity, retries)
        return bins if needed <= slots else None

    def _dealt(self, slots: int, costs: Floats, capacity: int) -> Ints | None:
        bins = np.empty(len(costs), np.int64)
        one_slot = (np.arange(len(bins)), np.array([0, len(bins)]), np.array([np.inf]))
        limits = (capacity, self.most, slots * self.ranks)
        return bins if deal(bins, *one_slot, costs, self.sizes, self.counts, *limits) else None

    def _squeezed(self, slots: int) -> Ints | None:
        """Let the bins overflow, and level their sizes until they no longer do."""
        loads = self.sizes.astype(np.float64)
        if (bins := self._dealt(slots, loads, UNLIMITED)) is None:
            return None
        limits = (UNLIMITED, self.most, slots * self.ranks)
        level(bins, 1, loads, self.sizes, self.counts, *limits, self.capacity + 0.5, self.effort)
        return bins if np.bincount(bins, self.sizes).max() <= self.capacity else None
