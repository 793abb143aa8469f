"""What a worker does: turns some records into one shard."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from stepfeed._types import Floats
from stepfeed.errors import DataError
from stepfeed.indexing.catalog import Entry, shard_path, write_listing
from stepfeed.indexing.settings import IndexSettings
from stepfeed.indexing.stamps import Stamp, digest_file, stamp_of
from stepfeed.indexing.writing import ShardWriter
from stepfeed.readers.blocks import Batch, Block, where
from stepfeed.tokenization.records import encode_records
from stepfeed.tokenization.shapes import (
    MISSING,
    BadRecordError,
    Shape,
    check_columns,
    find_field,
    find_shape,
    lacks,
    mixed_kinds,
    table_records,
)
from stepfeed.tokenization.tokenizer import load_tokenizer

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
        shape = find_shape(batch.records, settings)
        check_columns(batch.records, settings.columns)
    except BadRecordError as error:
        if batch.bad:  # the likelier cause
            raise _bad_record(name, batch.unit, batch.bad) from None
        raise DataError(f"{where(name, batch.unit, batch.places[0])}: {error}") from None
    return shape


@dataclass
class _Shard:
    settings: IndexSettings
    writer: ShardWriter
    bad: int = 0
    kinds: set[bool] = field(default_factory=set)

    def add_input(self, number: int, source: Input) -> None:
        shape, is_empty = source.shape, source.shape is None
        for batch in _batches(source):
            if batch.places:
                shape = shape or shape_of(source.name, batch, self.settings)
                self._add_batch(number, source.name, batch, shape)
            else:
                self._refuse(source.name, batch.unit, batch.bad)
            is_empty = is_empty and not (batch.places or batch.bad)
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
        numbers, reasons = _find_numbers(batch.records, settings.columns)
        batch, encoded = batch.without(reasons), None
        if shape.kind != "record":
            tokenizer = _load_once(settings.tokenizer) if shape.kind != "tokens" else None
            encoded = encode_records(batch.records, shape, tokenizer)
            batch, numbers = batch.without(encoded.bad), np.delete(numbers, list(encoded.bad), 0)
        self._refuse(name, batch.unit, batch.bad)
        if not batch.places:
            return
        writer.add_places(file, batch.unit, np.asarray(batch.places))
        writer.add_numbers(dict(zip(settings.columns, numbers.T, strict=True)))
        if encoded:
            writer.add_tokens(encoded)
        if not encoded or settings.keep_text:
            writer.add_records(batch.records)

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


def _find_numbers(records: Any, fields: Sequence[str]) -> tuple[Floats, dict[int, str]]:
    """Return these fields of each record that has them all, and what is wrong with the others."""
    if not fields:
        return np.empty((len(records), 0)), {}
    if not isinstance(records, list):
        records = table_records(records, fields)
    rows, reasons = [], {}
    for position, record in enumerate(records):
        try:
            rows.append([_number(record if isinstance(record, dict) else {}, n) for n in fields])
        except BadRecordError as error:
            reasons[position] = str(error)
    return np.reshape(rows, (-1, len(fields))), reasons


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
