"""What a worker does: turns some records into one shard."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from stepfeed.errors import DataError
from stepfeed.indexing.catalog import Entry, shard_path, write_listing
from stepfeed.indexing.formats.blocks import Batch, Block, where
from stepfeed.indexing.records import encode_records
from stepfeed.indexing.settings import IndexSettings
from stepfeed.indexing.shapes import (
    MISSING,
    BadRecordError,
    Shape,
    columns_for,
    find_field,
    find_shape,
    lacks,
    mixed_kinds,
)
from stepfeed.indexing.stamps import Stamp, digest_file, stamp_of
from stepfeed.indexing.tokenizer import load_tokenizer
from stepfeed.indexing.writing import ShardWriter

_load_once = lru_cache(maxsize=2)(load_tokenizer)


@dataclass(frozen=True)
class Input:
    """A file, or some of it."""

    name: str
    blocks: Callable[[], Iterable[Block]]
    shape: Shape | None = None  # known beforehand only for a part of a file
    stamp: Stamp | None = None  # of the file, when its digest was taken


@dataclass(frozen=True)
class Task:
    key: str
    inputs: Sequence[Input]
    size: int  # for the progress bar
    held: int = 0  # the bytes of data that it carries


def run_task(task: Task, settings: IndexSettings, scratch: Path) -> Entry:
    """Write the task's shard and then its listing. It may run twice, even at the same time."""
    with ExitStack() as files:
        shard = _Shard(settings, ShardWriter(files, scratch))
        for number, source in enumerate(task.inputs):
            shard.add_input(number, source)
        written = shard.writer.finish()
    writer = shard.writer
    entry = Entry(task.key, digest_file(written), writer.rows, shard.bad, writer.has_tokens)
    written.replace(shard_path(settings.cache, task.key))
    write_listing(settings.cache, task.key, [entry])
    return entry


def shape_of(name: str, batch: Batch, settings: IndexSettings) -> Shape:
    """Return a file's shape, from the first batch that has records."""
    try:
        return find_shape(batch.records, settings)
    except BadRecordError as error:
        if batch.bad:  # the likelier cause
            raise _bad_record(name, batch.unit, batch.bad) from None
        raise DataError(f"{where(name, batch.unit, batch.places[0])}: {error}") from None


@dataclass
class _Shard:
    settings: IndexSettings
    writer: ShardWriter
    bad: int = 0
    kinds: set[bool] = field(default_factory=set)

    def add_input(self, number: int, source: Input) -> None:
        shape, is_empty = source.shape, source.shape is None
        for batch in _batches(source):
            if len(batch.places):
                shape = shape or shape_of(source.name, batch, self.settings)
                self._add_batch(number, source.name, batch, shape)
            else:
                self._refuse(source.name, batch.unit, batch.bad)
            is_empty = is_empty and not (len(batch.places) or batch.bad)
        if is_empty:
            self._refuse(source.name, "", [(0, "the file has no records")])
        if source.stamp and stamp_of(Path(source.name))[:2] != source.stamp[:2]:
            raise DataError(
                f"{where(source.name)} changed while it was indexed: start again once it is written"
            )

    def _add_batch(self, file: int, name: str, batch: Batch, shape: Shape) -> None:
        settings, writer = self.settings, self.writer
        self.kinds.add(shape.kind == "record")
        if len(self.kinds) > 1:
            raise mixed_kinds(settings.source, where(name))
        records, places, bad = batch.records, np.asarray(batch.places), list(batch.bad)

        def keep(reasons: dict[int, str]) -> None:
            nonlocal records, places, numbers
            if reasons:
                bad.extend((int(places[position]), why) for position, why in reasons.items())
                kept = np.delete(np.arange(len(places)), list(reasons))
                is_list = isinstance(records, list)
                records = [records[k] for k in kept] if is_list else records.take(kept)
                places, numbers = places[kept], {key: v[kept] for key, v in numbers.items()}

        numbers, reasons = _find_numbers(records, settings.columns)
        keep(reasons)
        encoded = None
        if shape.kind != "record":
            tokenizer = _load_once(settings.tokenizer) if shape.kind != "tokens" else None
            encoded = encode_records(records, shape, tokenizer)
            keep(encoded.bad)
        self._refuse(name, batch.unit, bad)
        if not len(places):
            return
        writer.add_places(file, batch.unit, places)
        writer.add_numbers(numbers)
        if encoded:
            writer.add_tokens(encoded)
        if not encoded or settings.keep_text:
            writer.add_records(records)

    def _refuse(self, name: str, unit: str, bad: list[tuple[int, str]]) -> None:
        if bad and self.settings.bad_records == "error":
            raise _bad_record(name, unit, bad, ", or set `bad_records` to skip")
        self.bad += len(bad)


def _batches(source: Input) -> Iterator[Batch]:
    for block in source.blocks():
        yield from block.read()


def _bad_record(name: str, unit: str, bad: list[tuple[int, str]], other_fix: str = "") -> DataError:
    place, reason = min(bad)
    return DataError(f"{where(name, unit, place)}: {reason}: mend or remove it{other_fix}")


def _find_numbers(records: Any, fields: Sequence[str]) -> tuple[dict[str, Any], dict[int, str]]:
    """Return these fields of every record, and why some records have none."""
    if fields and not isinstance(records, list):
        records = records.select(columns_for(fields, records.column_names)).to_pylist()
    numbers, reasons = {name: np.zeros(len(records)) for name in fields}, {}
    for name, column in numbers.items():
        for position, record in enumerate(records):
            try:
                column[position] = _number(record if isinstance(record, dict) else {}, name)
            except BadRecordError as error:
                reasons[position] = str(error)
    return numbers, reasons


def _number(record: dict[str, Any], name: str) -> float:
    if (value := find_field(record, name)) is MISSING:
        raise BadRecordError(lacks(repr(name), record))
    try:
        number = float(value)  # a CSV has only text
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise BadRecordError(f"the field {name!r} is {value!r:.60}, not a number of at least 0")
    return number
