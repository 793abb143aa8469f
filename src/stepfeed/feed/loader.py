"""One source's samples as Python objects: loaded, seeded and cut."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stepfeed._random import derive_key, random_word
from stepfeed._samples import SampleId, Samples
from stepfeed.collate.tokens import cut
from stepfeed.errors import DataError
from stepfeed.stores.checked import describe_row, list_rows, read_rows
from stepfeed.stores.protocol import Column, Store
from stepfeed.stores.sequence import SequenceStore
from stepfeed.stores.tokens import TokenStore

# Told the source and row of each sample before it is loaded, so that a crash can be explained.
Watcher = Callable[[int, int], None]


def sample_seeds(samples: Samples, seed: int) -> list[int]:
    """Return a 32-bit seed for each sample, which is new in every epoch."""
    words = np.empty(len(samples), np.uint64)
    for source, positions in samples.by_source():
        words[positions] = derive_key("sample", seed, samples.names[source])
    for counters in (samples.epochs, samples.rows, samples.starts):
        words = random_word(words, counters.astype(np.uint64))  # type: ignore[arg-type]
    seeds: list[int] = (words >> np.uint64(32)).tolist()
    return seeds


class Loader:
    def __init__(self, store: Store, sizes: Column | None, seed: int) -> None:
        """`sizes` are those that the order was made from, if not the store's own."""
        self.store = store
        self._sizes = sizes
        self._seed = seed

    def load(self, samples: Samples, watch: Watcher | None = None) -> list[Any]:
        rows = np.ascontiguousarray(samples.rows)
        if (
            isinstance(self.store, TokenStore)
            and self.store.holds_only_tokens
            and self._sizes is None
        ):
            return self.store.read_spans(rows, samples.starts, samples.stops)
        if isinstance(self.store, SequenceStore):
            loaded = self._one_by_one(self.store, samples, watch)
        else:
            loaded = read_rows(self.store, samples[0].source, rows)
        sizes = (self.store.sizes if self._sizes is None else self._sizes)[rows]
        for index in np.flatnonzero((samples.starts > 0) | (samples.stops < sizes)).tolist():
            name = samples[index]
            loaded[index] = cut(loaded[index], int(sizes[index]), name.start, name.stop)
            if loaded[index] is None:
                raise DataError(
                    f"{self.describe(name)} cannot be cut to max_length, since no list or array "
                    f"in it has its size, {int(sizes[index]):,}: set oversize to skip, or raise "
                    "max_length"
                )
        return loaded

    def describe(self, name: SampleId) -> str:
        return describe_row(self.store, name.source, name.row)

    def _one_by_one(
        self, store: SequenceStore, samples: Samples, watch: Watcher | None
    ) -> list[Any]:
        rows, source = samples.rows.tolist(), int(samples.sources[0])
        seeds = sample_seeds(samples, self._seed) if store.takes_seed else [0] * len(rows)
        loaded = []
        for row, seed in zip(rows, seeds, strict=True):
            if watch is not None:
                watch(source, row)
            loaded.append(store.sample(row, seed))
        if watch is not None:
            watch(-1, -1)
        return loaded


def list_names(samples: Samples) -> str:
    """Name the samples of a micro-batch, for a message."""
    return "; ".join(
        list_rows(samples.names[source], samples.rows[positions])
        for source, positions in samples.by_source()
    )
