"""`Source.exclude`: rows that are passed over when their turn comes.

Unlike a filter, it moves no other sample in the shuffle, so it may be edited mid-run.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from stepfeed._types import Ints
from stepfeed.errors import DataError, SettingError
from stepfeed.sources.concat import Concatenation
from stepfeed.sources.pieces import Pieces
from stepfeed.stores.dataset import Dataset


class Exclusion:
    def __init__(self, rows: Sequence[int], dataset: Dataset, pieces: Pieces | None) -> None:
        """`rows` are sorted. There are no `pieces` under a window over a store that grows."""
        self.rows = np.array(rows, np.int64)
        self._pieces = pieces
        if not dataset.grows and rows[-1] >= len(dataset):
            raise SettingError(
                f"source {dataset.name!r} has rows 0 to {len(dataset) - 1:,}, and `exclude` names "
                f"{rows[-1]:,}: give the row numbers that `stepfeed show` gives"
            )
        if pieces is not None and all(self.hits(*chunk).all() for chunk in pieces.chunks(1024)):
            raise DataError(
                f"source {dataset.name!r}: `exclude` leaves none of its samples: name fewer rows, "
                "or remove the source"
            )

    def hits(self, rows: Ints, starts: Ints, stops: Ints) -> NDArray[np.bool_]:
        """Say which samples have a token of an excluded row."""
        if not isinstance(self._pieces, Concatenation):
            return self._has(rows)
        spans = self._pieces.spans(rows, starts, stops)
        return np.bincount(spans.samples[self._has(spans.rows)], minlength=len(rows)) > 0

    def most_lost(self, pieces: Pieces, in_tokens: bool) -> int:
        """Return a bound on the samples or tokens that an epoch loses."""
        sizes, policy = pieces.sizes[self.rows], pieces.policy
        if policy.max_length is None or policy.oversize not in ("split", "concat"):
            return int(sizes.sum()) if in_tokens else len(sizes)
        samples = int((sizes // (policy.max_length - 1) + 2).sum())
        return samples * policy.max_length if in_tokens else samples

    def _has(self, rows: Ints) -> NDArray[np.bool_]:
        found: NDArray[np.bool_] = self.rows.take(self.rows.searchsorted(rows), mode="clip") == rows
        return found
