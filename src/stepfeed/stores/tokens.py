"""Rows of tokens that lie in flat arrays, in any number of shards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stepfeed._types import Ints
from stepfeed.errors import DataError, SettingError
from stepfeed.storage.read_ahead import ReadAhead
from stepfeed.stores import gather
from stepfeed.stores.protocol import Column

_MOST_OPEN_SHARDS = 8192  # a process may hold about 65,000 mappings, over all its sources


@dataclass(frozen=True)
class TokenShard:
    """Row r is `tokens[offsets[r]:offsets[r + 1]]`, as in an Arrow list column.

    With `lengths`, row r instead starts at byte `offsets[r]` and has `lengths[r]` tokens.
    """

    tokens: NDArray[Any]
    offsets: NDArray[Any]
    labels: NDArray[Any] | None = None  # beside `tokens`; -100 where masked
    targets: NDArray[Any] | None = None  # of each whole row, which saves reading its labels
    lengths: NDArray[Any] | None = None
    name: str = "tokens in memory"  # for messages


@dataclass
class _OpenShards:
    """The kernels' table of addresses, and the shards that keep those addresses alive."""

    table: Ints
    shards: dict[int, TokenShard] = field(default_factory=dict)
    has_labels: bool = False


class TokenStore:
    """A store over shards of `row_counts` rows each. `load(k)` opens shard k when first needed."""

    most_open_shards = _MOST_OPEN_SHARDS

    def __init__(
        self, row_counts: ArrayLike, load: Callable[[int], TokenShard], fingerprint: str
    ) -> None:
        self.fingerprint = fingerprint
        self._load = load
        self._first_rows = np.concatenate([[0], np.cumsum(row_counts, dtype=np.int64)])
        self._index_ahead, self._tokens_ahead = ReadAhead(), ReadAhead()
        self._close_shards()

    def __len__(self) -> int:
        return int(self._first_rows[-1])

    def __getstate__(self) -> dict[str, Any]:
        # A copy must neither use the original's addresses nor carry its tokens along.
        return self.__dict__ | {"_open": _OpenShards(np.zeros_like(self._open.table))}

    @property
    def sizes(self) -> Column:
        return _Sizes(self)

    def shard_of(self, row: int) -> tuple[int, int]:
        """Return the shard that holds a row, and the row's number within it."""
        shard = int(np.searchsorted(self._first_rows, row, side="right")) - 1
        return shard, row - int(self._first_rows[shard])

    @property
    def holds_only_tokens(self) -> bool:
        """Whether `read_spans` gives all that `read` does."""
        return type(self).read is TokenStore.read

    def read(self, rows: Ints, /) -> Sequence[Any]:
        return self.read_spans(rows, np.zeros(len(rows), np.int64), self.sizes[rows])

    def read_spans(self, rows: Ints, starts: Ints, stops: Ints) -> list[dict[str, Any]]:
        """Return [start, stop) of each row, and leave the rest of it unread."""
        opened, places = self._locate(_ints(rows))
        samples = []
        for (number, begin, length), start, stop in zip(
            places.tolist(), starts.tolist(), stops.tolist(), strict=True
        ):
            shard, span = opened.shards[number], slice(begin + start, begin + min(stop, length))
            sample = {"input_ids": shard.tokens[span].astype(np.int64)}
            if shard.labels is not None:
                sample["labels"] = shard.labels[span].astype(np.int64)
            samples.append(sample)
        return samples

    def targets(self, rows: Ints, starts: Ints, stops: Ints, /) -> Ints:
        rows, starts, stops = _ints(rows), _ints(starts), _ints(stops)
        if not self._find_shards(rows)[0].has_labels:  # every rank asks, for the whole step
            return np.maximum(stops - starts - 1, 0)
        opened, places = self._locate(rows)
        return gather.count_labels(self._first_rows, opened.table, rows, places, starts, stops)

    def copy_tokens(
        self, rows: Ints, starts: Ints, stops: Ints, offsets: Ints, ids: Ints, labels: Ints, /
    ) -> None:
        if not all(out.dtype == np.int64 and out.flags.carray for out in (ids, labels)):
            raise SettingError("`ids` and `labels` must be writable, contiguous arrays of int64")
        opened, places = self._locate(_ints(rows))
        pieces = opened.table, places, _ints(starts), _ints(stops)
        spans = partial(gather.token_spans, *pieces)
        done = self._tokens_ahead.run(
            len(places), spans, gather.copy_rows, *pieces, _ints(offsets), ids, labels
        )
        if done < len(places):
            shard, _, length = places[done].tolist()
            raise DataError(
                f"{opened.shards[shard].name}: row {rows[done]} has {length:,} tokens, but "
                f"[{starts[done]}, {stops[done]}) was asked for: leave `sizes` out for tokens"
            )

    def _close_shards(self) -> _OpenShards:
        # Replaced and never emptied, since a kernel on another thread may be using the old one.
        table = np.zeros((len(self._first_rows) - 1, gather.TABLE_WIDTH), np.int64)
        self._open = opened = _OpenShards(table)
        return opened

    def _find_shards(self, rows: Ints) -> tuple[_OpenShards, Ints]:
        """Open the shards of some rows. Returns places that have only their shard filled in."""
        opened = self._open
        if len(opened.shards) > self.most_open_shards:
            opened = self._close_shards()
        places = np.empty((len(rows), 3), np.int64)
        if gather.find_shards(self._first_rows, opened.table, rows, places):
            shards = places[:, gather.SHARD]
            if shards.min() < 0:
                raise DataError(f"there is no row {rows[shards.argmin()]} among {len(self):,} rows")
            for number in np.unique(shards[opened.table[shards, gather.READY] == 0]).tolist():
                self._open_shard(opened, number)
        return opened, places

    def _locate(self, rows: Ints) -> tuple[_OpenShards, Ints]:
        opened, places = self._find_shards(rows)
        found = self._first_rows, opened.table, rows, places
        spans = partial(gather.index_spans, *found)
        done = self._index_ahead.run(len(rows), spans, gather.locate_rows, *found)
        if done < len(rows):
            number, row = self.shard_of(int(rows[done]))
            raise DataError(
                f"{opened.shards[number].name} is damaged: the place of its row {row} makes no "
                "sense. Copy or build it again"
            )
        return opened, places

    def _open_shard(self, opened: _OpenShards, number: int) -> None:
        shard = opened.shards.setdefault(number, self._load(number))
        rows = int(self._first_rows[number + 1] - self._first_rows[number])
        entry = opened.table[number]
        for column, array, length in (
            (gather.TOKENS, shard.tokens, len(shard.tokens)),
            (gather.LABELS, shard.labels, len(shard.tokens)),
            (gather.OFFSETS, shard.offsets, rows + (shard.lengths is None)),
            (gather.LENGTHS, shard.lengths, rows),
            (gather.TARGETS, shard.targets, rows),
        ):
            if array is None:
                continue
            any_width = column in (gather.TOKENS, gather.LABELS)
            readable = array.dtype.kind in "iu" if any_width else array.dtype in ("i4", "i8")
            if not (readable and array.shape == (length,) and array.flags.c_contiguous):
                raise DataError(
                    f"{shard.name} is damaged: it has {array.shape} of {array.dtype} in place of "
                    f"{length:,} integers. Copy or build it again"
                )
            entry[column] = array.ctypes.data
            entry[column + 1] = -array.itemsize if array.dtype.kind == "i" else array.itemsize
        if shard.labels is not None:
            opened.has_labels = True
        entry[gather.TOKEN_COUNT] = len(shard.tokens)
        if shard.lengths is not None:
            entry[gather.OFFSET_SHIFT] = shard.tokens.itemsize.bit_length() - 1
        entry[gather.READY] = True  # last, since other threads read the table without a lock


class _Sizes:
    def __init__(self, store: TokenStore) -> None:
        self._store = store

    def __len__(self) -> int:
        return len(self._store)

    def __getitem__(self, rows: Ints, /) -> Ints:
        rows = _ints(rows)
        sizes = np.empty_like(rows)
        for first in range(0, len(rows), _MOST_OPEN_SHARDS):
            part = slice(first, first + _MOST_OPEN_SHARDS)
            sizes[part] = self._store._locate(rows[part])[1][:, gather.LENGTH]
        return sizes


def _ints(values: ArrayLike) -> Ints:
    """Give every array the one type that the kernels are compiled for."""
    return np.ascontiguousarray(values, np.int64)
