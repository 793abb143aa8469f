"""A source's sizes as whole numbers, checked as they are read."""

import inspect
from typing import Any

import numpy as np

from stepfeed._types import Ints
from stepfeed.errors import DataError
from stepfeed.indexing.settings import IndexSettings
from stepfeed.sources.measures import measure
from stepfeed.stores.protocol import Grows, Store


class Sizes:
    """Those that the recipe gives, or else the store's, which may be a list or a method."""

    def __init__(self, store: Store, settings: IndexSettings) -> None:
        self._store = store
        self._source = settings.source
        self._column: Any = None  # None: ask anew each time, since the store's may be replaced
        own = store.sizes
        if settings.sizes is not None:
            column = self._column = measure(store, settings.sizes, settings, whole=True)
        else:
            column = _as_column(own)
            if not isinstance(store, Grows):
                self._column = column
        self.are_the_stores = column is own and not callable(own)

    def __getitem__(self, rows: Ints, /) -> Ints:
        column = _as_column(self._store.sizes) if self._column is None else self._column
        try:
            sizes = np.asarray(column(rows) if callable(column) else column[rows])
        except IndexError:
            raise DataError(
                f"source {self._source!r} has no size for row {rows.max()}: its store needs one "
                "for each row"
            ) from None
        if sizes.dtype.kind == "i" and sizes.min(initial=0) >= 0:
            return sizes.astype(np.int64, copy=False)
        good = (sizes >= 0) & (sizes < 2**53) & (np.floor(sizes) == sizes)
        if not good.all():
            bad = good.argmin()
            raise DataError(
                f"source {self._source!r}, row {rows[bad]} has size {sizes[bad]}: a size is a "
                "whole number of at least 0. To share out fractions, use Blend(by=...)"
            )
        return sizes.astype(np.int64)


def _as_column(sizes: Any) -> Any:
    """Return what an array of rows can index, or a function of the rows."""
    if callable(sizes):
        sizes = sizes if inspect.signature(sizes).parameters else sizes()
    return np.asarray(sizes) if isinstance(sizes, list | tuple | range) else sizes
