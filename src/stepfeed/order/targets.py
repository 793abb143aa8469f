"""How many loss terms samples have, reading as few of them as can be."""

import logging
from collections.abc import Callable, Mapping

import numpy as np

from stepfeed._types import Ints
from stepfeed.collate.tokens import MASKS, count_targets, is_token_sample
from stepfeed.stores.protocol import HasTargets, Store


class Targets:
    """Asks the store. If it cannot tell, one sample shows what kind they all are."""

    def __init__(self, name: str, store: Store) -> None:
        self._name = name
        self._store = store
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
        (sample,) = self._store.read(row)
        if not is_token_sample(sample):
            return _sizes
        if not (isinstance(sample, Mapping) and sample.keys() & {"labels", *MASKS}):
            return _shifted_sizes
        logging.getLogger("stepfeed").warning(
            f"stepfeed: source {self._name!r} has labels, so every rank reads every sample to "
            "count them; a `targets` method on its store would save that"
        )
        return self._read_and_count

    def _read_and_count(self, rows: Ints, starts: Ints, stops: Ints) -> Ints:
        counts = map(count_targets, self._store.read(rows), starts.tolist(), stops.tolist())
        return np.fromiter(counts, np.int64, len(rows))


def _sizes(rows: Ints, starts: Ints, stops: Ints) -> Ints:
    return stops - starts


def _shifted_sizes(rows: Ints, starts: Ints, stops: Ints) -> Ints:
    return np.maximum(stops - starts - 1, 0)
