"""Gives each sample a rank and a slot."""

from typing import Any, NamedTuple

import numpy as np

from stepfeed._types import Ints
from stepfeed.batching.items import Items, count_runs, packed_bins_bound, slots_for, stable_order
from stepfeed.batching.layout import UNLIMITED, Layout, aligned, cost_of, most_rows, width_for
from stepfeed.batching.packed import plan_packed
from stepfeed.batching.padded import plan_padded
from stepfeed.errors import DataError


class Assignment(NamedTuple):
    bins: Ints  # of each sample. Bin b is in slot b // ranks
    slots: int


def assign(lengths: Ints, layout: Layout, ranks: int, groups: Ints | None = None) -> Assignment:
    """Place samples that each fit the layout. `groups` are numbered from 0, and kept together."""
    if len(lengths) == 0:
        return Assignment(np.zeros(0, np.int64), 0)
    items, order = _as_items(lengths, layout, groups)
    bins, slots = _plan(items, layout, ranks, grouped=groups is not None)
    unsorted = np.empty(len(bins), np.int64)
    unsorted[order] = bins
    return Assignment(unsorted if groups is None else unsorted[groups], slots)


def slots_bound(lengths: Ints, layout: Layout, ranks: int) -> int:
    """No plan has fewer slots than this. When padded, and without groups, some plan has as few."""
    if len(lengths) == 0:
        return 0
    items, _ = _as_items(lengths, layout, None)
    if layout.packed:
        return slots_for(packed_bins_bound(items, layout), layout, ranks)
    reach = np.arange(len(lengths)) + most_rows(layout, items.sizes)
    return slots_for(count_runs(reach), layout, ranks)


def _plan(items: Items, layout: Layout, ranks: int, grouped: bool) -> tuple[Ints, int]:
    count, size = len(items.sizes), int(items.sizes[0])
    if size == items.sizes[-1] and not grouped and not (layout.packed and layout.widths):
        most = min(layout.max_tokens // size if size else count, layout.max_samples or count)
        slots = slots_for(-(-count // most), layout, ranks)
        each, extra = divmod(count, slots * ranks)
        bins = np.arange(slots * ranks)
        return bins.repeat(each + (bins < extra)), slots
    return (plan_packed if layout.packed else plan_padded)(items, layout, ranks)


def _as_items(lengths: Ints, layout: Layout, groups: Ints | None) -> tuple[Items, Ints]:
    """Return the items, largest first, and the sample or group that each of them is."""
    sizes = aligned(layout, lengths) if layout.packed else width_for(layout, lengths)
    if groups is None:
        order = _largest_first(sizes)
        sizes = sizes[order]
        return Items(sizes, cost_of(layout, sizes), np.ones(len(sizes), np.int64)), order
    counts = np.bincount(groups)
    members, starts = stable_order(groups, len(counts)), counts.cumsum() - counts
    combine: Any = np.add if layout.packed else np.maximum
    costs = combine.reduceat(cost_of(layout, sizes[members]), starts)
    sizes = combine.reduceat(sizes[members], starts)
    _check_groups(sizes, counts, members[starts], layout)
    order = _largest_first(sizes)
    return Items(sizes[order], costs[order], counts[order]), order


def _largest_first(sizes: Ints) -> Ints:
    largest = sizes.item(sizes.argmax())
    return stable_order(largest - sizes, largest)


def _check_groups(sizes: Ints, counts: Ints, first_samples: Ints, layout: Layout) -> None:
    tokens = sizes if layout.packed else sizes * counts
    budget = layout.longest if layout.packed else layout.max_tokens
    for amounts, limit, what, setting in (
        (tokens, budget, "tokens with padding", "max_tokens"),
        (counts, layout.max_samples or UNLIMITED, "samples", "max_samples"),
    ):
        if int(amounts.max()) > limit:
            culprit = amounts.argmax()
            raise DataError(
                f"the group of sample {first_samples[culprit]} has {amounts[culprit]:,} {what}, "
                f"and a micro-batch holds {limit:,}: raise {setting}, or leave out groups, which "
                "plan_step keeps in one micro-batch"
            )
