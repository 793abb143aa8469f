"""Plans micro-batches under several limits at once, or in buckets: vector bin packing.

First-fit in a few orders gives the slots, and if rows are packed, dissolving bins may save some.
Packings with no more than those are then balanced, and the quickest is taken.
"""

from collections.abc import Iterator
from math import isqrt
from typing import NamedTuple

import numpy as np

from stepfeed._types import Floats, Ints
from stepfeed.batching.items import (
    NEAR_ENOUGH,
    heaviest_first,
    quickest,
    slots_for,
    without_empty_bins,
)
from stepfeed.batching.layout import Layout
from stepfeed.batching.vector_kernels import (
    COST,
    COUNT,
    TOKENS,
    Packing,
    Problem,
    balance,
    dissolve,
    first_fit,
    packing_of,
)

_SHARE = 4096  # items. More are dealt into shares, packed in turn, to keep the time linear
_RUN_PATIENCE = 128  # items that a bin passes over, in an order that keeps like ones together
_EFFORT = 400  # swaps weighed for each item, in one search
_MOST_EFFORT = 2_000_000  # past this, a tenth as many
_ROUNDS = 6  # of forming slots and balancing them
_REACH = 256  # bins of other slots that a slot swaps with
_BISECTIONS = 7
_FEW = 512  # items, up to which several orders are bisected


class _Order(NamedTuple):
    items: Ints
    patience: int


def plan_vector(problem: Problem, ties: Ints, layout: Layout, ranks: int) -> tuple[Ints, int]:
    """Return each item's bin, and the number of slots. Bin b is in slot b // ranks.

    Of two like items, that with the lower of `ties` is placed first.
    """
    packer = _Packer(problem, layout, ranks)
    packings = [(each, packer.first_fit(each)) for each in _orders(problem, packer.shares, ties)]
    dense = min((bins for _, bins in packings), key=_count)
    if layout.packed:  # in padded rows, a slot that is saved this way costs more in padding
        dense = packer.with_fewer_bins(dense, slots_for(int(packer.bounds.sum()), layout, ranks))
    slots = slots_for(_count(dense), layout, ranks)
    if slots * ranks == 1 or (ranks == layout.count_multiple == 1 and layout.packed):
        return dense, slots  # nothing waits for anything

    costs = problem.sizes[:-1, COST]
    tries = (packer.balanced(start, slots) for start in packer.starts(packings, dense, slots))
    return quickest(tries, costs.sum(), costs.max(), ranks), slots


def bins_bound(problem: Problem) -> int:
    """No packing has fewer bins than this."""
    return int(_bounds(problem, _shares(problem)).sum())


def is_within_limits(problem: Problem, bins: Ints) -> bool:
    return not packing_of(problem, bins, _count(bins)).excess.any()


def _count(bins: Ints) -> int:
    return int(bins.max()) + 1


def _shares(problem: Problem) -> Floats:
    """Return the part of each limit that each item takes alone. The tokens' limit is first."""
    sizes, extras = problem.sizes[:-1], TOKENS + problem.sides
    shares = np.where(problem.padded, sizes * sizes[:, COUNT, None], sizes) / problem.limits
    tokens = shares[:, TOKENS:extras].sum(axis=1)
    return np.column_stack([tokens, shares[:, COUNT], shares[:, extras:]])


def _bounds(problem: Problem, shares: Floats) -> Ints:
    """Return a lower bound on each bucket's bins: by the totals, and by the items over a half."""
    amounts = np.column_stack([shares, shares > 0.5 + 1e-12]).T
    totals = np.max([np.bincount(problem.buckets, each) for each in amounts], axis=0)
    return np.array(np.maximum(np.ceil(totals * (1 - 1e-9)), 1), np.int64)


def _orders(problem: Problem, shares: Floats, ties: Ints) -> Iterator[_Order]:
    """Yield orders for first-fit. No one of them suits every step."""
    items, sizes = len(shares), problem.sizes[:-1]

    def by(*keys: Floats | Ints) -> Ints:
        """Sort by bucket, and then by falling keys."""
        return np.lexsort((ties, *(-key for key in reversed(keys)), problem.buckets))

    total = shares.sum(axis=1)
    dealt = np.arange(items) % -(-items // _SHARE)
    for key in (shares.max(axis=1), total, shares @ shares.sum(axis=0), shares[:, 0]):
        order = by(key)
        yield _Order(order[np.lexsort((dealt, problem.buckets[order]))], _SHARE)

    # Padding is least where like samples lie together: by one size, or in strips of it, as in
    # sort-tile-recursive packing.
    padded = (sizes / problem.limits)[:, problem.padded]
    room = padded.sum(axis=1)
    strips = isqrt(int(room.sum())) + 1
    for size in padded.T:
        yield _Order(order := by(size, room, total), _RUN_PATIENCE)
        if padded.shape[1] > 1 and room.any():
            strip = np.empty(items)
            strip[order] = np.ceil(room[order].cumsum() / room.sum() * strips).clip(1, strips)
            # Every other strip runs backwards, so that a bin across two holds like samples.
            yield _Order(by(-strip, np.where(strip % 2, room - size, size - room)), _RUN_PATIENCE)


class _Packer:
    def __init__(self, problem: Problem, layout: Layout, ranks: int) -> None:
        self.problem, self.layout, self.ranks = problem, layout, ranks
        self.shares = _shares(problem)
        self.bounds = _bounds(problem, self.shares)
        effort = _EFFORT * len(self.shares)
        self.effort = max(min(effort, _MOST_EFFORT), effort // 10)

    def first_fit(self, order: _Order, longest_time: float = np.inf) -> Ints:
        return first_fit(self.problem, order.items, longest_time, order.patience)

    def with_fewer_bins(self, bins: Ints, least_slots: int) -> Ints:
        """Dissolve the emptiest bins one by one, for as long as that works and may save a slot."""
        effort, bounds = self.effort, self.bounds.copy()
        fullness = self.shares.sum(axis=1)
        while (count := _count(bins)) > least_slots * self.ranks and effort > 0:
            buckets = np.empty(count, np.int64)
            buckets[bins] = self.problem.buckets
            may_go = (np.bincount(buckets) > bounds)[buckets]
            if not may_go.any():
                break
            victim = int(np.where(may_go, np.bincount(bins, fullness), np.inf).argmin())
            others = np.flatnonzero((buckets == buckets[victim]) & (np.arange(count) != victim))
            packing = packing_of(self.problem, bins, count)
            own = min(effort, int(_EFFORT * packing.held[others, 0, COUNT].sum()))
            effort -= own - dissolve(self.problem, packing, victim, others, own) + len(bins)
            if packing.excess.any():
                bounds[buckets[victim]] = count  # its bucket is left alone
            else:
                bins = packing.bins - (packing.bins > victim)
        return bins

    def starts(
        self, packings: list[tuple[_Order, Ints]], dense: Ints, slots: int
    ) -> Iterator[Ints]:
        """Yield packings for the local search to begin from, the quickest to make first."""
        count = slots * self.ranks

        def time(bins: Ints) -> float:
            return self._lock_step(packing_of(self.problem, bins, max(count, _count(bins))))

        packings = sorted(packings, key=lambda each: time(each[1]))
        fitting = [(order, bins) for order, bins in packings if _count(bins) <= count]
        yield fitting[0][1] if fitting else dense
        if fitting and not self.problem.has_fixed_rows:  # a fixed shape is best filled
            tried = fitting[: 1 if self.layout.packed or len(dense) > _FEW else 3]
            yield min((self._multifit(order, bins, slots) for order, bins in tried), key=time)
        least_padded = packings[0][1]
        if not self.layout.packed and _count(least_padded) > count:
            fewer = self.with_fewer_bins(least_padded, slots)
            yield from [fewer] if _count(fewer) <= count else []

    def balanced(self, bins: Ints, slots: int) -> tuple[Ints, float]:
        """Form slots from bins of like time and balance each. Return the lock-step time too."""
        count, effort, before = slots * self.ranks, self.effort, np.inf
        if self.layout.count_multiple > 1:
            bins = without_empty_bins(bins.copy(), count)
        packing = packing_of(self.problem, bins, count)
        if not self.layout.packed and self.ranks > 1 and slots > 1:  # first cut the padding
            trimmed = packing_of(self.problem, bins, count)
            for _ in range(2):
                balance(self.problem, trimmed, 1, _REACH, effort // 2)
            packing = min(packing, trimmed, key=self._lock_step)
        for number in range(_ROUNDS):
            packing = packing_of(self.problem, heaviest_first(packing.bins, packing.times), count)
            reach, own = self.ranks + _REACH * (number > 0 or self.ranks == 1), effort // 2
            effort -= own - balance(self.problem, packing, self.ranks, reach, own)
            if (time := self._lock_step(packing)) * NEAR_ENOUGH**0.1 > before:
                break
            before = time
        return heaviest_first(packing.bins, packing.times), time

    def _multifit(self, order: _Order, bins: Ints, slots: int) -> Ints:
        """Bisect for the least time a bin under which first-fit needs no more slots."""
        count = slots * self.ranks
        too_low = float(self.problem.sizes[:, COST].sum()) / count
        limit = float(packing_of(self.problem, bins, count).times.max())
        for _ in range(_BISECTIONS):
            if limit <= too_low * NEAR_ENOUGH:
                break
            middle = (too_low * limit) ** 0.5
            if _count(trial := self.first_fit(order, middle)) <= count:
                bins, limit = trial, middle
            else:
                too_low = middle
        return bins

    def _lock_step(self, packing: Packing) -> float:
        return float(np.sort(packing.times)[:: -self.ranks].sum())
