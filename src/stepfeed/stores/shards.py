"""The shards that indexing writes, as stores."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic_core import from_json

from stepfeed._types import Ints
from stepfeed.errors import DataError, StoreError
from stepfeed.storage.mapping import map_file
from stepfeed.stores import shard_format as names
from stepfeed.stores.protocol import Column
from stepfeed.stores.sequence import Constant
from stepfeed.stores.tokens import TokenShard, TokenStore

_MOST_OPEN_SHARDS = 4096


class Shard(NamedTuple):
    path: Path
    rows: int
    first_file: int


@dataclass(frozen=True)
class Index:
    """All that is known about a source before any shard is opened."""

    shards: Sequence[Shard]
    files: Sequence[str]  # their names, for messages
    fingerprint: str
    bad_records: int
    numbers: Sequence[str]  # the fields that the shards hold as columns
    has_records: bool


class RecordShards:
    """Whole records, each as a dict. Every size is 1."""

    def __init__(self, index: Index) -> None:
        self.fingerprint = index.fingerprint
        self._index = index
        self._starts = np.cumsum([0, *(shard.rows for shard in index.shards)])
        self._batches: dict[int, Any] = {}

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._index,)

    @property
    def sizes(self) -> Column:
        return Constant(1)

    def read(self, rows: Ints, /) -> Sequence[Any]:
        shards, inner = self._find(rows)
        return [self._record(*place) for place in zip(shards.tolist(), inner.tolist(), strict=True)]

    def column(self, name: str, /) -> Column | None:
        return _Numbers(self, names.NUMBER_PREFIX + name) if name in self._index.numbers else None

    def origin(self, row: int, /) -> str:
        rows = np.array([row])
        file, unit, place = (
            int(_Numbers(self, name)[rows][0]) for name in (names.FILE, names.UNIT, names.PLACE)
        )
        name = self._index.files[self._index.shards[self._find(rows)[0][0]].first_file + file]
        return f"{name}, {names.UNITS[unit]} {place}" if unit else name

    def losses(self) -> dict[str, int]:
        return {"bad_records": self._index.bad_records} if self._index.bad_records else {}

    def _find(self, rows: Ints) -> tuple[Ints, Ints]:
        rows = np.asarray(rows, np.int64)
        if len(outside := rows[(rows < 0) | (rows >= len(self))]):
            raise DataError(f"there is no row {outside[0]} among {len(self):,} rows")
        shards = np.searchsorted(self._starts, rows, side="right") - 1
        return shards, rows - self._starts[shards]

    def _batch(self, shard: int) -> Any:
        if (batch := self._batches.get(shard)) is None:
            if len(self._batches) >= _MOST_OPEN_SHARDS:
                self._batches = {}
            batch = self._batches[shard] = _open(self._index.shards[shard])
        return batch

    def _record(self, shard: int, row: int) -> Any:
        batch = self._batch(shard)
        within = batch[names.RECORD_ROW][row].as_py()
        packed = _view(batch[names.RECORDS][row - within].values)
        run = pa.ipc.open_stream(pa.py_buffer(packed)).read_all()
        record = run.slice(within, 1).to_pylist()[0]
        return from_json(record[names.JSON]) if names.JSON in record else record


class TokenShards(TokenStore):
    """Rows of tokens. If the records were kept too, a sample has their fields beside its tokens."""

    def __init__(self, index: Index) -> None:
        rows = [shard.rows for shard in index.shards]
        super().__init__(rows, partial(_load_tokens, index.shards), index.fingerprint)
        self._records = RecordShards(index)
        self._index = index

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._index,)

    @property
    def holds_only_tokens(self) -> bool:
        return not self._index.has_records

    def read(self, rows: Ints, /) -> Sequence[Any]:
        samples = super().read(rows)
        if self.holds_only_tokens:
            return samples
        return [
            (record if isinstance(record, dict) else {"text": record}) | sample
            for record, sample in zip(self._records.read(rows), samples, strict=True)
        ]

    def column(self, name: str, /) -> Column | None:
        return self._records.column(name)

    def origin(self, row: int, /) -> str:
        return self._records.origin(row)

    def losses(self) -> dict[str, int]:
        return self._records.losses()


@dataclass(frozen=True)
class _Numbers:
    store: RecordShards
    name: str

    def __getitem__(self, rows: Ints, /) -> NDArray[Any]:
        shards, inner = self.store._find(rows)
        numbers = np.empty(len(inner))
        order = np.argsort(shards, kind="stable")
        for group in np.split(order, np.flatnonzero(np.diff(shards[order])) + 1):
            if len(group):
                column = self.store._batch(int(shards[group[0]]))[self.name]
                numbers[group] = _view(column)[inner[group]]
        return numbers


def _view(array: Any) -> NDArray[Any]:
    return np.from_dlpack(array)  # `to_numpy` would import pandas, and delay the first step


def _open(shard: Shard) -> Any:
    try:
        return pa.ipc.open_file(map_file(shard.path)).get_batch(0)
    except (pa.ArrowException, OSError) as error:
        raise StoreError(
            f"the shard {str(shard.path)!r} was removed or damaged while in use ({error}): start "
            "again, and it will be rebuilt"
        ) from error


def _load_tokens(shards: Sequence[Shard], number: int) -> TokenShard:
    batch = _open(shards[number])
    has_labels = names.LABELS in batch.schema.names
    return TokenShard(
        tokens=_view(batch[names.TOKENS].values),
        offsets=_view(batch[names.TOKENS].offsets),
        labels=_view(batch[names.LABELS].values) if has_labels else None,
        targets=_view(batch[names.TARGETS]) if has_labels else None,
        name=str(shards[number].path),
    )
