"""The views that a source's keys put over its data, in order."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from stepfeed._settings import ReadSettings
from stepfeed._types import Ints
from stepfeed.recipe.model import Source
from stepfeed.sources.numbers import counts_of, numbers_of, sizes_in_units
from stepfeed.stores.dataset import Dataset
from stepfeed.stores.protocol import Column

View = Callable[[Dataset, Source, ReadSettings], Dataset]


def with_sizes(dataset: Dataset, source: Source, settings: ReadSettings) -> Dataset:
    """Apply `Source.sizes`. What went by the store's own sizes goes with them."""
    if source.sizes is None:
        return dataset
    if source.size_unit is None:
        sizes = numbers_of(dataset, source.sizes, settings.cache, whole=True)
    else:
        sizes = sizes_in_units(dataset, source.sizes, settings.cache, source.size_unit)
    own = dataset.given_sizes
    if isinstance(own, np.ndarray) and isinstance(sizes, np.ndarray) and np.array_equal(own, sizes):
        return dataset
    return replace(
        dataset,
        given_sizes=sizes,
        count_targets=dataset.count_targets if own is None else None,
        row_targets=None,
        copy_tokens=None,
        token_store=None,
        read_spans=None,
    )


def with_targets(dataset: Dataset, source: Source, settings: ReadSettings) -> Dataset:
    """Apply `Source.targets`, in place of any that the samples' labels would give."""
    if source.targets is None:
        return dataset
    column = counts_of(dataset, source.targets, settings.cache, "targets")
    count = partial(_of_whole_rows, column)
    return replace(dataset, count_targets=count, row_targets=None, token_store=None)


def _of_whole_rows(column: Column, rows: Ints, starts: Ints, stops: Ints) -> Ints:
    return np.array(column[rows], np.int64)


def sizes_name(source: Source) -> object:
    """Return `sizes` as a cache's key needs it: a field's name must change with the unit."""
    is_rounded = isinstance(source.sizes, str) and source.size_unit is not None
    return f"{source.sizes} in units of {source.size_unit!r}" if is_rounded else source.sizes


VIEWS: list[View] = [with_sizes, with_targets]
