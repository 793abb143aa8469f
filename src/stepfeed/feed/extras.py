"""The extra sizes and buckets of a step's samples, and the checks that they can be laid out."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from stepfeed._samples import Samples
from stepfeed._types import Ints
from stepfeed.batching.checks import number_groups
from stepfeed.batching.extras import NO_EXTRAS, Extras, over_limit, unknown_limit
from stepfeed.batching.layout import Layout
from stepfeed.errors import DataError
from stepfeed.sources.source import OpenSource

_MOST_CHECKED = 2**24  # samples of a source. More are checked as they come, to start at once
_MOST_LISTED = 50


def extra_names(sources: Sequence[OpenSource]) -> list[str]:
    return sorted({name for source in sources for name in source.extras.sizes})


class StepExtras:
    """A source that lacks an extra size has 0 of it, and one without `bucket` the label None."""

    def __init__(self, sources: Sequence[OpenSource], layout: Layout) -> None:
        self._sources = sources
        self._layout = layout
        self._names = sorted({*extra_names(sources), *(layout.extra_limits or ())})
        self._has_buckets = any(source.extras.labels for source in sources)

    def of(self, samples: Samples) -> Extras:
        if not (self._names or self._has_buckets):
            return NO_EXTRAS
        sizes = {name: np.zeros(len(samples), np.int64) for name in self._names}
        labels: list[Any] = [None] * len(samples)
        for number, own in samples.by_source():
            source, rows = self._sources[number], samples.rows[own]
            for name in source.extras.sizes:
                sizes[name][own] = _within_limit(source, name, rows, self._layout)
            if source.extras.labels:
                for position, label in zip(own.tolist(), source.extras.labels(rows), strict=True):
                    labels[position] = label
        return Extras(sizes, number_groups(labels, len(labels)) if self._has_buckets else None)


def check_extras(sources: Sequence[OpenSource], layout: Layout, is_whole_recipe: bool) -> None:
    """Refuse a limit on nothing, and a sample that is known to be over one or to lack a number."""
    known = extra_names(sources)
    for name in (layout.extra_limits or ()) if is_whole_recipe else ():
        if name not in known:
            raise unknown_limit(name, known, "give a source extra_sizes={%r: ...}")
    for source in sources:
        pieces, spec = source.pieces, source.spec
        has_numbers = spec.extra_sizes or spec.targets is not None
        if not has_numbers or pieces is None or spec.weight == 0 or len(pieces) > _MOST_CHECKED:
            continue
        over: dict[str, list[Ints]] = defaultdict(list)
        for rows, starts, stops in pieces.chunks():
            drawn = ~np.isin(rows, spec.exclude)
            for name, column in source.extras.sizes.items():
                over[name].append(rows[drawn][column[rows[drawn]] > _limit(layout, name)])
            if spec.targets is not None:
                source.targets(rows[drawn], starts[drawn], stops[drawn])
        for name, parts in over.items():
            _within_limit(source, name, np.concatenate(parts), layout)


def _limit(layout: Layout, name: str) -> int:
    return (layout.extra_limits or {}).get(name, np.iinfo(np.int64).max)


def _within_limit(source: OpenSource, name: str, rows: Ints, layout: Layout) -> Ints:
    sizes: Ints = source.extras.sizes[name][rows]
    if sizes.max(initial=0) > (limit := _limit(layout, name)):
        worst, over = int(sizes.argmax()), np.unique(rows[sizes > limit]).tolist()
        count = f". That is the largest of {len(over):,} rows found over it" * (len(over) > 1)
        raise DataError(
            f"{source.dataset.describe(int(rows[worst]))} {over_limit(name, sizes[worst], limit)}, "
            f"or {_leaving_out(source, name, over, limit)}{count}"
        )
    return sizes


def _leaving_out(source: OpenSource, name: str, rows: list[int], limit: int) -> str:
    """Return how to leave out all the rows that are over a limit."""
    how = (source.spec.extra_sizes or {})[name]
    if isinstance(how, str) and all(part.isidentifier() for part in how.split(".")):
        kept = "" if source.spec.where is None else f"({source.spec.where}) and "
        return f'leave such rows out with `where: "{kept}{how} <= {limit}"`'
    if len(rows) <= _MOST_LISTED:
        return f"put {f'rows {rows}' if rows[1:] else f'row {rows[0]}'} in `exclude`"
    return f'store that size in a field `n`, and leave such rows out with `where: "n <= {limit}"`'
