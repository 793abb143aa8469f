"""How many loss terms samples have, reading as few of them as can be."""

import logging
from collections.abc import Callable

import numpy as np

from stepfeed._types import Ints
from stepfeed.collate.tokens import count_targets, has_labels, ids_of, is_token_sample
from stepfeed.stores.checked import read_rows
from stepfeed.stores.protocol import Column, HasTargets, Store


class Targets:
    """Asks the store. If it cannot tell, one sample shows what kind they all are."""

    def __init__(self, name: str, store: Store, sizes: Column) -> None:
        self._name = name
        self._store = store
        self._sizes = sizes
        self._count: Callable[[Ints, Ints, Ints], Ints] | None = None
        if isinstance(store, HasTargets):
            self._count = store.targets

    @property
    def needs_a_look(self) -> bool:
        return self._count is None

    def __call__(self, rows: Ints, starts: Ints, stops: Ints) -> Ints:
        if self._count is None:
            self._count = self._look_at(rows[:1])
        return self._count(rows, starts, stops)

    def _look_at(self, row: Ints) -> Callable[[Ints, Ints, Ints], Ints]:
        (sample,) = read_rows(self._store, self._name, row)
        # Integers are tokens only if their size is their number.
        if not is_token_sample(sample) or len(ids_of(sample)) != self._sizes[row][0]:
            return _sizes
        if not has_labels(sample):
            return _shifted_sizes
        logging.getLogger("stepfeed").warning(
            f"stepfeed: source {self._name!r} has labels, so every rank reads every sample to "
            "count them; a `targets` method on its store would save that"
        )
        return self._read_and_count

    def _read_and_count(self, rows: Ints, starts: Ints, stops: Ints) -> Ints:
        samples = read_rows(self._store, self._name, rows)
        counts = map(count_targets, samples, starts.tolist(), stops.tolist())
        return np.fromiter(counts, np.int64, len(rows))


def _sizes(rows: Ints, starts: Ints, stops: Ints) -> Ints:
    return stops - starts


def _shifted_sizes(rows: Ints, starts: Ints, stops: Ints) -> Ints:
    return np.maximum(stops - starts - 1, 0)
