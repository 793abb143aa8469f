"""An Arrow table as a store, with no copy of its tokens."""

import sys
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stepfeed._types import Ints
from stepfeed.stores.sequence import TokenSequenceStore
from stepfeed.stores.tokens import TokenShard, TokenStore


class TableRows:
    """The rows of a table as dicts. `order` says which rows, if not all in turn."""

    def __init__(self, table: pa.Table, order: Ints | None = None) -> None:
        self.batches = [batch for batch in table.to_batches() if len(batch)]
        self.order = order
        self._first_rows = np.cumsum([0, *map(len, self.batches)])

    def __len__(self) -> int:
        return int(self._first_rows[-1]) if self.order is None else len(self.order)

    def __getitem__(self, row: int) -> dict[str, Any]:
        row = row if self.order is None else int(self.order[row])
        batch = int(self._first_rows.searchsorted(row, side="right")) - 1
        record: dict[str, Any]
        [record] = self.batches[batch].slice(row - int(self._first_rows[batch]), 1).to_pylist()
        return record

    def take(self, rows: Ints) -> pa.Table:
        """Return some of the table's rows. `Table.take` would first join all its batches."""
        ascending = np.argsort(rows, kind="stable")
        numbers = self._first_rows.searchsorted(rows[ascending], side="right") - 1
        present, firsts = np.unique(numbers, return_index=True)
        parts = zip(present.tolist(), np.split(rows[ascending], firsts[1:]), strict=True)
        taken = [self.batches[k].take(part - self._first_rows[k]) for k, part in parts]
        return pa.Table.from_batches(taken).take(np.argsort(ascending))


def is_integer_lists(kind: pa.DataType) -> bool:
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind)
    return bool(
        (is_list or pa.types.is_fixed_size_list(kind))
        and (pa.types.is_integer(kind.value_type) or pa.types.is_boolean(kind.value_type))
    )


def flat_lists(lists: pa.Array) -> tuple[NDArray[Any], Ints]:
    """Return a list array's values, not copied, and where each list begins and the last ends."""
    values = lists.flatten().to_numpy(zero_copy_only=False)
    if pa.types.is_fixed_size_list(lists.type):
        return values, np.arange(len(lists) + 1) * lists.type.list_size
    offsets = lists.offsets.to_numpy()
    return values, offsets - offsets[0] if offsets[0] else offsets


class TableTokenStore(TokenSequenceStore):
    """Rows of `input_ids` and perhaps `labels`, which are copied straight into batches."""

    def __init__(self, data: Any, rows: TableRows, source: str, cache_key: str | None) -> None:
        """`data` gives the same samples as `rows`, in the form that the user knows."""
        super().__init__(data, source, cache_key)
        self._order = rows.order
        load = partial(_shard, rows.batches, f"source {source!r}")
        self._tokens = TokenStore([len(batch) for batch in rows.batches], load, "")
        self._tokens.most_open_shards = sys.maxsize  # they are mapped already

    def targets(self, rows: Ints, starts: Ints, stops: Ints, /) -> Ints:
        if self.whole_targets is None:
            return np.maximum(stops - starts - 1, 0)
        counts = np.array(self.whole_targets[rows], np.int64)
        cut = np.flatnonzero(stops - starts != self.sizes[rows])
        counts[cut] = self._tokens.targets(self._in_table(rows[cut]), starts[cut], stops[cut])
        return counts

    def copy_tokens(
        self, rows: Ints, starts: Ints, stops: Ints, offsets: Ints, ids: Ints, labels: Ints, /
    ) -> None:
        self._tokens.copy_tokens(self._in_table(rows), starts, stops, offsets, ids, labels)

    def _in_table(self, rows: Ints) -> Ints:
        return rows if self._order is None else self._order[rows]


def _shard(batches: list[pa.RecordBatch], name: str, number: int) -> TokenShard:
    batch = batches[number]
    tokens, offsets = flat_lists(batch["input_ids"])
    labels = flat_lists(batch["labels"])[0] if "labels" in batch.schema.names else None
    return TokenShard(tokens, offsets, labels, name=name)
