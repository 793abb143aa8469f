"""One source's samples as Python objects: loaded, seeded and cut."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stepfeed._random import derive_key, random_word
from stepfeed._samples import Samples
from stepfeed._types import Ints
from stepfeed.sources.contents import Contents
from stepfeed.stores.dataset import Dataset, Skipped, list_rows, or_skipped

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
    def __init__(self, dataset: Dataset, contents: Contents, seed: int, for_default: bool) -> None:
        """`for_default`: the samples are for default collation, and not for the user's own."""
        self.dataset = dataset
        self._contents = contents
        self._seed = seed
        self._for_default = for_default

    def load(self, samples: Samples, watch: Watcher | None = None) -> list[Any]:
        """Return each sample, or `Skipped` in its place."""
        rows, contents = np.ascontiguousarray(samples.rows), self._contents
        if self.dataset.read_spans is not None:
            pieces = self.dataset.read_spans(rows, samples.starts, samples.stops)
        else:
            columns = rows, self.dataset.sizes[rows], samples.starts, samples.stops
            whole = self._read(samples, watch)
            pieces = map_unskipped(contents.piece, whole, *columns)
        if not self._for_default:
            return pieces
        return map_unskipped(contents.collatable, pieces, rows, samples.sizes)

    def _read(self, samples: Samples, watch: Watcher | None) -> list[Any]:
        if (read_one := self.dataset.read_one) is None:
            return self.dataset.read_or_skip(np.ascontiguousarray(samples.rows))
        rows, source = samples.rows.tolist(), int(samples.sources[0])
        seeds = sample_seeds(samples, self._seed) if self.dataset.takes_seed else [0] * len(rows)
        loaded = []
        for row, seed in zip(rows, seeds, strict=True):
            if watch is not None:
                watch(source, row)
            loaded.append(or_skipped(read_one, row, seed))
        if watch is not None:
            watch(-1, -1)
        return loaded


def map_unskipped(function: Callable[..., Any], samples: list[Any], *columns: Ints) -> list[Any]:
    """Call `function` with each sample and its numbers. `Skipped` stays as it is."""
    rows = zip(samples, *(column.tolist() for column in columns), strict=True)
    return [row[0] if isinstance(row[0], Skipped) else function(*row) for row in rows]


def list_names(samples: Samples) -> str:
    """Name the samples of a micro-batch, for a message."""
    return "; ".join(
        list_rows(samples.names[source], samples.rows[positions])
        for source, positions in samples.by_source()
    )
