"""Writes one shard, of any size, in the memory of one batch."""

import mmap
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray
from pydantic_core import to_json

from stepfeed._types import IGNORED, Floats, Ints
from stepfeed.errors import DataError
from stepfeed.readers.columnar import serialize
from stepfeed.stores import shard_format as names
from stepfeed.tokenization.records import Encoded

_INTEGERS = tuple(map(np.dtype, ("u1", "u2", "i4", "i8")))  # each holds all of the one before
_COPY_STEP = 1 << 18
_MOST_IN_MEMORY = 4 << 20


class _Spool:
    """A column that grows on disk. Integers take the narrowest type that holds them all."""

    def __init__(self, files: ExitStack, folder: Path) -> None:
        spool = partial(tempfile.SpooledTemporaryFile, _MOST_IN_MEMORY, dir=folder)
        self._open: Callable[[], Any] = lambda: files.enter_context(spool())
        self._file = self._open()
        self._dtype = _INTEGERS[0]
        self.length = 0

    def add(self, values: NDArray[Any]) -> None:
        dtype = np.promote_types(self._dtype, _narrowest(values))
        if dtype != self._dtype:
            earlier = self.values()
            self._file, self._dtype, self.length = self._open(), dtype, 0
            self.copy(earlier)
        self._file.write(np.ascontiguousarray(values, dtype).data)
        self.length += len(values)

    def copy(self, values: NDArray[Any]) -> None:
        for start in range(0, len(values), _COPY_STEP):
            self.add(values[start : start + _COPY_STEP])

    def values(self, dtype: str | None = None) -> NDArray[Any]:
        if not self.length:
            return np.empty(0, dtype or self._dtype)
        if self._file.tell() <= _MOST_IN_MEMORY:
            self._file.seek(0)
            return np.frombuffer(self._file.read(), self._dtype)
        self._file.flush()
        mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(mapped, self._dtype)

    def add_wide(self, values: ArrayLike) -> None:
        """Add to a column that is always of 64-bit integers."""
        self._dtype = _INTEGERS[-1]
        self.add(np.asarray(values))


def _narrowest(values: NDArray[Any]) -> np.dtype[Any]:
    if values.dtype.kind == "f":
        return values.dtype
    low, high = int(values.dtype.kind == "i" and values.min(initial=0)), int(values.max(initial=0))
    return next(t for t in _INTEGERS if np.iinfo(t).min <= low and high <= np.iinfo(t).max)


class ShardWriter:
    """Takes a batch's places first, and then what else there is to say about the same rows."""

    def __init__(self, files: ExitStack, scratch: Path) -> None:
        self._scratch = scratch
        self._columns: dict[str, _Spool] = defaultdict(lambda: _Spool(files, scratch))
        self._items: dict[str, _Spool] = defaultdict(lambda: _Spool(files, scratch))
        self._new_rows = 0
        self.rows = 0

    @property
    def has_tokens(self) -> bool:
        return names.TOKENS in self._items

    def add_places(self, file: int, unit: str, places: Ints) -> None:
        self._new_rows = len(places)
        self.rows += len(places)
        self._columns[names.FILE].add(np.full(len(places), file))
        self._columns[names.UNIT].add(np.full(len(places), names.UNITS.index(unit)))
        self._columns[names.PLACE].add(places)

    def add_numbers(self, numbers: Mapping[str, Floats]) -> None:
        for name, values in numbers.items():
            self._columns[names.NUMBER_PREFIX + name].add(values)

    def add_tokens(self, encoded: Encoded) -> None:
        if encoded.labels is not None and names.LABELS not in self._items:
            self._start_labels()
        if names.LABELS in self._items:
            labels = encoded.ids if encoded.labels is None else encoded.labels
            self._items[names.LABELS].add(labels)
            counted = np.cumsum(labels != IGNORED)
            first, last = encoded.offsets[:-1], encoded.offsets[1:] - 1
            self._columns[names.TARGETS].add_wide(counted[last] - counted[first])
        self._add_lists(names.TOKENS, encoded.ids, encoded.offsets[1:])

    def add_records(self, records: Any) -> None:
        if not isinstance(records, pa.Table):
            texts = [_as_json(record) for record in records]
            offsets = np.cumsum([0, *map(len, texts)], dtype=np.int64)
            buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(texts))]
            column = pa.Array.from_buffers(pa.large_binary(), len(texts), buffers)
            records = pa.Table.from_arrays([column], [names.JSON])
        packed = np.frombuffer(serialize(records), np.uint8)
        self._add_lists(names.RECORDS, packed, np.full(self._new_rows, len(packed)))
        self._columns[names.RECORD_ROW].add(np.arange(self._new_rows))

    def finish(self) -> Path:
        """Write the shard in the scratch folder, and return its path."""
        columns = {name: _arrow(spool.values()) for name, spool in self._columns.items()}
        lists = {
            name: pa.LargeListArray.from_arrays(
                columns[names.TOKENS if name == names.LABELS else name], _arrow(spool.values())
            )
            for name, spool in self._items.items()
        }
        columns |= lists
        batch = pa.RecordBatch.from_arrays(list(columns.values()), list(columns))
        path = self._scratch / uuid.uuid4().hex
        with path.open("wb") as file, pa.ipc.new_file(file, batch.schema) as writer:
            writer.write_batch(batch)
        return path

    def _add_lists(self, name: str, items: NDArray[Any], ends: Ints) -> None:
        offsets = self._columns[name]
        if not offsets.length:
            offsets.add_wide([0])
        offsets.add_wide(ends + self._items[name].length)
        self._items[name].add(items)

    def _start_labels(self) -> None:
        """The rows so far had none, so their labels are their tokens."""
        self._items[names.LABELS].copy(self._items[names.TOKENS].values())
        sizes = np.diff(self._columns[names.TOKENS].values("i8"))
        self._columns[names.TARGETS].add_wide(sizes - 1)


def _arrow(values: NDArray[Any]) -> Any:
    """`pa.array` would import pandas, which takes each worker a second."""
    buffers = [None, pa.py_buffer(values)]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def _as_json(record: Any) -> bytes:
    try:
        return to_json(record, fallback=_plain)
    except ValueError as error:
        raise DataError(
            f"the record {record!a:.60} cannot be kept for the blend's function ({error}): blend "
            "by a numeric field"
        ) from error


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)
