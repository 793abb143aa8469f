"""Tokens straight from stores into a step's arrays, with no object for each sample."""

from collections.abc import Sequence
from typing import Any

from stepfeed._samples import EPOCH, Samples
from stepfeed.batching.micro_batch import MicroBatch
from stepfeed.collate.arrays import TokenArrays
from stepfeed.stores.dataset import Dataset
from stepfeed.stores.tokens import joint_reader


class Gather:
    def __init__(self, datasets: Sequence[Dataset]) -> None:
        self._copies = {n: each.copy_tokens for n, each in enumerate(datasets) if each.copy_tokens}
        self._reader = joint_reader([each.token_store for each in datasets])
        self.sources = frozenset(self._copies)  # those that it can read

    def read(self, members: Samples, micro_batches: Sequence[MicroBatch]) -> list[Any] | None:
        """Return the data of each micro-batch, or None if some member is of another source."""
        if not self.sources:
            return None
        joint, others = members.partition(self._reader.has_store)
        if not all(source in self.sources for source, _ in others):
            return None
        arrays = TokenArrays(micro_batches)
        sources, rows, starts, stops = members.table.T[:EPOCH].copy()
        offsets, out = arrays.offsets, (arrays.ids, arrays.labels)
        spans = rows[joint], starts[joint], stops[joint], offsets[joint]
        self._reader.copy_tokens(sources[joint], *spans, *out)
        for source, own in others:
            self._copies[source](rows[own], starts[own], stops[own], offsets[own], *out)
        return arrays.finish()
