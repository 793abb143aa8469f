"""The views that a source's keys put over its data, in order."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from stepfeed._settings import ReadSettings
from stepfeed.recipe.model import Source
from stepfeed.sources.numbers import numbers_of
from stepfeed.stores.dataset import Dataset

View = Callable[[Dataset, Source, ReadSettings], Dataset]


def with_sizes(dataset: Dataset, source: Source, settings: ReadSettings) -> Dataset:
    """Apply `Source.sizes`. What went by the store's own sizes goes with them."""
    if source.sizes is None:
        return dataset
    sizes, own = numbers_of(dataset, source.sizes, settings.cache, whole=True), dataset.given_sizes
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


VIEWS: list[View] = [with_sizes]
