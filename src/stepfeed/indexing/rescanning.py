"""Reads an indexed source's records again, for a field that its shards do not hold."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stepfeed._settings import ReadSettings
from stepfeed.errors import DataError
from stepfeed.indexing.shards import Index, RecordShards
from stepfeed.indexing.updating import Reader
from stepfeed.readers.blocks import Parsed
from stepfeed.storage.file import File

# From a field's name, to batches that have at least that field, each with its file's number.
Batches = Callable[[str], Iterable[tuple[int, Parsed]]]


def file_batches(
    files: Sequence[File], read: Reader, settings: ReadSettings, name: str
) -> Iterator[tuple[int, Parsed]]:
    settings = replace(settings, only_field=name)
    for number, file in enumerate(files):
        for block in read(file, settings):
            yield from ((number, batch) for batch in block.read())
        file.check()


def record_batches(batches: Callable[[], Iterable[Any]], name: str) -> Iterator[tuple[int, Parsed]]:
    row = 0
    for records in batches():
        yield 0, Parsed(records, range(row, row := row + len(records)))


@dataclass(frozen=True)
class Rescan:
    """A `RecordScan` that passes over the records that indexing skipped."""

    key: str
    batches: Batches
    index: Index
    source: str

    def __call__(self, name: str, /) -> Iterator[tuple[Any, bool]]:
        shards, done = RecordShards(self.index), 0
        for file, batch in self.batches(name):
            if self.index.losses["bad_records"]:
                rows = np.arange(done, min(done + len(batch.places), len(shards)))
                files, places = shards.places(rows)
                skipped = ~np.isin(batch.places, places[files == file])
                batch = batch.without(dict.fromkeys(np.flatnonzero(skipped).tolist(), ""))
            done += len(batch.places)
            if batch.places:
                yield batch.records, batch.are_cells
        if done != len(shards):
            raise DataError(
                f"source {self.source!r} has {done:,} records, and its index {len(shards):,}: "
                "run `stepfeed index` where the cache can be written"
            )
