"""Items, their extra sizes and a layout -> the columns that the vector planner packs."""

import numpy as np

from stepfeed._types import Ints
from stepfeed.batching.checks import check_groups_fit
from stepfeed.batching.extras import Extras
from stepfeed.batching.items import Items
from stepfeed.batching.layout import Layout
from stepfeed.batching.vector_kernels import Problem
from stepfeed.errors import DataError

_MOST = 2**53 - 1  # up to which floats count exactly


def as_problem(
    items: Items, order: Ints, layout: Layout, extras: Extras, groups: Ints | None
) -> Problem:
    """`order` has the sample or group that each item is. `items.sizes` may have several sides."""
    extras = (extras if groups is None else _of_groups(extras, groups, layout)).of(order)
    named = layout.extra_limits or {}
    sides = items.sizes.reshape(len(order), -1).T
    costs = items.costs if layout.packed else items.costs * items.counts
    columns = [costs, items.counts, *sides, *(extras.sizes[name] for name in named)]
    sizes = np.zeros((len(order) + 1, len(columns)))
    sizes[:-1] = np.column_stack(columns)
    budget = layout.longest if layout.packed else layout.max_tokens
    limits = [_MOST, layout.max_samples or _MOST, *[budget] * len(sides), *named.values()]
    padded = [False, False, *[not layout.packed] * len(sides)]
    buckets = np.zeros(len(order), np.int64)
    if extras.buckets is not None:
        buckets = np.unique(extras.buckets, return_inverse=True)[1]
    return Problem(
        sizes,
        buckets,
        np.array([min(limit, _MOST) for limit in limits], np.float64),
        np.array(padded + [name in layout.padded_extras for name in named]),
        len(sides),
        layout.quadratic_cost,
        bool(layout.widths) and not layout.packed,
    )


def _of_groups(extras: Extras, groups: Ints, layout: Layout) -> Extras:
    """Return each group's sum, or its largest if padded, once each is known to fit."""
    _, firsts, counts = np.unique(groups, return_index=True, return_counts=True)
    sizes = {}
    for name, limit in (layout.extra_limits or {}).items():
        sizes[name] = combined = np.zeros(len(firsts), np.int64)
        is_padded = name in layout.padded_extras
        (np.maximum if is_padded else np.add).at(combined, groups, extras.sizes[name])
        amounts, what = (
            (combined * counts, f"{name} with padding") if is_padded else (combined, name)
        )
        check_groups_fit(amounts, firsts, limit, what, f"extra_limits[{name!r}]")
    if extras.buckets is None:
        return Extras(sizes)
    buckets = extras.buckets[firsts]
    if len(strays := np.flatnonzero(buckets[groups] != extras.buckets)):
        raise DataError(
            f"samples {firsts[groups[strays[0]]]} and {strays[0]} are in one group, which shares a "
            "micro-batch, but in two buckets, which never do: give a group's samples one bucket"
        )
    return Extras(sizes, buckets)
