"""Truncation that keeps the tokenizer's closing tokens, such as [SEP], as transformers does."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stepfeed._corrections import Correction
from stepfeed._types import Ints
from stepfeed.stores.dataset import Dataset


def closed_when_cut(dataset: Dataset) -> Dataset:
    """Return the view in which a row that is cut short still ends with `dataset.closing`."""
    closer = _Closer(dataset)
    copy_tokens = closer.copy_tokens if dataset.copy_tokens else None
    view = replace(dataset, read_spans=closer.read_spans, copy_tokens=copy_tokens, token_store=None)
    return view.corrected(Correction.CLOSING_TOKEN)


@dataclass(frozen=True)
class _Closer:
    parent: Any  # a dataset that has `read_spans`

    def read_spans(self, rows: Ints, starts: Ints, stops: Ints) -> list[Any]:
        samples: list[Any] = self.parent.read_spans(rows, starts, stops)
        closing = self.parent.closing
        for at in self._cut(rows, starts, stops).tolist():
            kept = samples[at]["input_ids"][: -len(closing)]
            samples[at]["input_ids"] = np.append(kept, np.array(closing, kept.dtype))
        return samples

    def copy_tokens(
        self, rows: Ints, starts: Ints, stops: Ints, offsets: Ints, ids: Ints, labels: Ints
    ) -> None:
        self.parent.copy_tokens(rows, starts, stops, offsets, ids, labels)
        ends = (offsets + stops - starts)[self._cut(rows, starts, stops)]
        for back, token in enumerate(reversed(self.parent.closing), 1):
            ids[ends - back] = labels[ends - back] = token

    def _cut(self, rows: Ints, starts: Ints, stops: Ints) -> Ints:
        has_room = stops - starts > len(self.parent.closing)
        return np.flatnonzero((stops < self.parent.sizes[rows]) & has_room)
