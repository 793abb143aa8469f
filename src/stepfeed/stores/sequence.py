"""A Python sequence as a store."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stepfeed._types import Ints
from stepfeed.collate.tokens import count_targets, has_labels
from stepfeed.errors import DataError
from stepfeed.stores.checked import failure
from stepfeed.stores.protocol import Column


def has_parameter(function: Callable[..., Any], name: str) -> bool:
    """Return whether a user's function asks for the argument `name`."""
    try:
        return name in inspect.signature(function).parameters
    except (TypeError, ValueError):  # a built-in with no signature
        return False


class Constant:
    """The same number for every row."""

    def __init__(self, value: int) -> None:
        self.value = value

    def __getitem__(self, rows: Ints, /) -> Ints:
        return np.full(len(rows), self.value, np.int64)


class SequenceStore:
    """Anything with a length and an index. Its samples are loaded one by one.

    Its `fingerprint` may rest on a few samples only. `cache_key` stands for all of them, and is
    None where nothing does, so that nothing measured from them is kept on disk.
    """

    def __init__(self, data: Any, source: str, cache_key: str | None = None) -> None:
        self.sizes: Column = Constant(1)
        self.sized_by: object = None  # the `Source.sizes` that gave them
        self.looks_like_tokens = True
        self.fingerprint = ""
        self.cache_key = cache_key
        self.find_column: Callable[[str], Column | None] | None = None
        self.data = data
        self._source = source
        self._length = len(data)
        self.takes_seed = has_parameter(data.__getitem__, "seed")

    def __len__(self) -> int:
        return self._length

    def sample(self, row: int, seed: int = 0) -> Any:
        """Load one sample. A `__getitem__` that has a parameter named `seed` gets it."""
        try:
            return self.data.__getitem__(row, seed=seed) if self.takes_seed else self.data[row]
        except Exception as error:
            raise failure(f"reading source {self._source!r}, row {row}", error) from error

    def read(self, rows: Ints, /) -> Sequence[Any]:
        return [self.sample(row) for row in rows.tolist()]

    def targets(self, rows: Ints, starts: Ints, stops: Ints, /) -> Ints:
        return stops - starts

    def column(self, name: str, /) -> Column | None:
        return self.find_column(name) if self.find_column else None


class TokenSequenceStore(SequenceStore):
    """A sequence of token samples."""

    has_labels: bool | None = False  # None: row 0 has none, and the others have not been seen
    whole_targets: Column | None = None  # of each uncut row, if they have been counted

    def sample(self, row: int, seed: int = 0) -> Any:
        sample = super().sample(row, seed)
        if self.has_labels is None and has_labels(sample) and "input_ids" in sample:
            size = len(sample["input_ids"])
            if count_targets(sample, 0, size) != max(size - 1, 0):
                raise DataError(
                    f"source {self._source!r}, row {row} has labels or a mask and row 0 has not, "
                    "so its targets were miscounted: give them to every sample, or leave `sizes` "
                    "out"
                )
        return sample

    def targets(self, rows: Ints, starts: Ints, stops: Ints, /) -> Ints:
        if not self.has_labels:
            return np.maximum(stops - starts - 1, 0)
        if self.whole_targets is None:
            counts, unknown = np.empty(len(rows), np.int64), np.ones(len(rows), bool)
        else:
            counts = np.array(self.whole_targets[rows], np.int64)
            unknown = stops - starts != self.sizes[rows]
        for index in np.flatnonzero(unknown).tolist():
            [sample] = self.read(rows[index : index + 1])
            counts[index] = count_targets(sample, int(starts[index]), int(stops[index]))
        return counts
