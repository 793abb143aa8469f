"""Tokens straight from stores into a step's arrays, with no object for each sample."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stepfeed._samples import Samples
from stepfeed.batching.micro_batch import MicroBatch
from stepfeed.collate.arrays import TokenArrays
from stepfeed.stores.dataset import Dataset


class Gather:
    def __init__(self, datasets: Sequence[Dataset]) -> None:
        self._copies = {n: each.copy_tokens for n, each in enumerate(datasets) if each.copy_tokens}
        self.sources = frozenset(self._copies)  # those that it can read

    def read(self, samples: Samples, micro_batches: Sequence[MicroBatch]) -> list[Any] | None:
        """Return the data of each micro-batch, or None if some sample is of another source."""
        members = samples[np.concatenate([micro.members for micro in micro_batches])]
        counts = np.bincount(members.sources).tolist()
        if not all(source in self._copies for source, count in enumerate(counts) if count):
            return None
        arrays = TokenArrays(micro_batches)
        by_source = members.sources.argsort(kind="stable")
        _, rows, starts, stops, _ = members.table.T.take(by_source, axis=1)
        offsets, end = arrays.offsets[by_source], 0
        for source, count in enumerate(counts):
            if count:
                own = slice(end, end := end + count)
                self._copies[source](
                    rows[own], starts[own], stops[own], offsets[own], arrays.ids, arrays.labels
                )
        return arrays.finish()
