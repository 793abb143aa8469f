"""`episode: file`: the rows of each file are one episode."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from stepfeed._digest import digest
from stepfeed._settings import ReadSettings
from stepfeed._types import Ints
from stepfeed.formats.fingerprints import column_digest
from stepfeed.formats.paths import as_paths
from stepfeed.indexing.shards import FILE_NUMBER
from stepfeed.storage.listing import WILDCARD, is_folder
from stepfeed.stores.dataset import Dataset


@dataclass(frozen=True, eq=False)
class FileEpisodes:
    bounds: Ints  # the first row of each episode, and then the number of rows

    def episode_count(self) -> int:
        return len(self.bounds) - 1

    def episode_rows(self, first: int, stop: int, /) -> range:
        return range(self.bounds[first], self.bounds[stop])

    def episodes_of(self, rows: Ints, /) -> Ints:
        return self.bounds.searchsorted(rows, side="right") - 1

    def followed_by(self, lengths: Sequence[int]) -> "FileEpisodes":
        ends = self.bounds[-1] + np.cumsum(lengths, dtype=np.int64)
        return FileEpisodes(np.concatenate([self.bounds, ends]))


def with_file_episodes(dataset: Dataset, file_count: int) -> Dataset:
    """Return the view of indexed or copied files in which each that has rows is an episode."""
    files, rows = dataset.column(FILE_NUMBER), len(dataset)
    assert files is not None
    # A binary search for every file's first row at once.
    numbers = np.arange(file_count + 1)
    low, high = np.zeros_like(numbers), np.full_like(numbers, rows)
    while len(left := np.flatnonzero(low < high)):
        middle = (low[left] + high[left]) // 2
        is_before = files[middle] < numbers[left]
        low[left[is_before]] = middle[is_before] + 1
        high[left[~is_before]] = middle[~is_before]
    bounds = np.unique(low)
    fingerprint = digest(dataset.fingerprint, "episodes", column_digest(bounds, len(bounds)))
    return replace(dataset, episodes=FileEpisodes(bounds), identify=partial(_given, fingerprint))


def missing_to_follow(data: object, settings: ReadSettings) -> str | None:
    """Return the key that a window lacks to follow its folder or glob, if it has the other."""
    if (settings.episode is None) == (settings.journal is None):
        return None
    if not any(is_folder(path) or WILDCARD.search(path) for path in as_paths(data) or ()):
        return None
    return "the window a `journal`" if settings.episode else "the source `episode: file`"


def _given(fingerprint: str, sizes: object) -> str:
    return fingerprint
