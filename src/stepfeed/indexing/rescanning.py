"""Reads an indexed source's records again, for a field that its shards do not hold."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

import numpy as np

from stepfeed._settings import ReadSettings
from stepfeed.errors import DataError
from stepfeed.indexing.pool import ProcessPool, usable_cores
from stepfeed.indexing.shards import Index, RecordShards
from stepfeed.indexing.updating import Reader
from stepfeed.readers.blocks import Block, Parsed
from stepfeed.readers.fields import columns_for
from stepfeed.storage.file import File

_WORTH_PROCESSES = 256 << 20  # bytes; parsing is far quicker than tokenizing

# From a field's name, to batches that have at least that field, each with its file's number.
Batches = Callable[[str], Iterable[tuple[int, Parsed]]]


def file_batches(
    files: Sequence[File], read: Reader, settings: ReadSettings, name: str
) -> Iterator[tuple[int, Parsed]]:
    settings, cores = replace(settings, only_field=name), usable_cores()
    blocks = ((n, block) for n, file in enumerate(files) for block in read(file, settings))
    pending: deque[tuple[int, Callable[[], Iterable[Parsed]]]] = deque()
    pool, work = None, 0
    with ExitStack() as stack:
        for number, block in blocks:
            work += max(block.size, block.held)
            if pool is None and work > _WORTH_PROCESSES and cores > 1:
                pool = stack.enter_context(ProcessPool(cores))
            result = block.read if pool is None else pool.submit(_trimmed, block, name).result
            pending.append((number, result))
            if len(pending) > 2 * cores:
                number, result = pending.popleft()
                yield from zip(repeat(number), result())
        for number, result in pending:
            yield from zip(repeat(number), result())
    for file in files:
        file.check()


def _trimmed(block: Block, name: str) -> list[Parsed]:
    """Parse a block, and send back only the field. A first record stays whole, for errors."""
    batches = list(block.read())
    for batch in batches:
        if isinstance(batch.records, list):
            for record in batch.records[1:]:
                if isinstance(record, dict):
                    for other in record.keys() - columns_for([name], list(record)):
                        del record[other]
    return batches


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
