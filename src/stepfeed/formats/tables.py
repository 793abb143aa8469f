"""What the order needs to know of an Arrow table, found a batch of rows at a time."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stepfeed._digest import digest
from stepfeed._types import IGNORED, Ints
from stepfeed.collate.tokens import MASKS, count_targets
from stepfeed.formats.fingerprints import column_digest
from stepfeed.indexing.cache import cached_array
from stepfeed.stores.arrow import flat_lists, is_integer_lists
from stepfeed.tokenization.shapes import match_name

_CACHED_FROM = 2**24  # bytes; a smaller table takes a few milliseconds to go through
_ROWS_AT_ONCE = 1024


class TokenCounts(NamedTuple):
    sizes: Ints
    targets: Ints | None  # None when every token but the first is one
    is_plain: bool  # no mask hides anything, and there are no labels or one for each token
    digest: str


def find_column(table: pa.Table, name: str) -> pa.ChunkedArray | None:
    """Return the column with a dotted name, in any letter case."""
    while (found := match_name(table.column_names, name)) is None:
        if not any(pa.types.is_struct(kind) for kind in table.schema.types):
            return None
        table = table.flatten()
    return table[found]


def numeric_column(table: pa.Table, order: Ints | None, name: str) -> NDArray[Any] | None:
    column = find_column(table, name)
    if column is None or column.null_count or not _is_number(column.type):
        return None
    values: NDArray[Any] = column.to_numpy()
    return values if order is None else values[order]


def is_numeric(kind: pa.DataType) -> bool:
    """Return whether a column holds numbers, or lists of them."""
    kind = getattr(kind, "storage_type", kind)
    return is_numeric(kind.value_type) if hasattr(kind, "value_type") else _is_number(kind)


def _is_number(kind: pa.DataType) -> bool:
    types = pa.types
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def count_tokens(table: pa.Table, order: Ints | None, cache: Path, key: str) -> TokenCounts | None:
    """Count the tokens and targets of each row. Return None if one of them lacks a value."""
    names = [name for name in ("input_ids", "labels", *MASKS) if name in table.column_names]

    def build() -> Ints:
        """Return three facts, followed by the sizes and any targets."""
        batches = [b for b in table.select(names).to_batches(_ROWS_AT_ONCE) if len(b)]
        if any(_has_nulls(column) for batch in batches for column in batch.columns):
            return np.zeros(3, np.int64)
        sizes, targets, plain = zip(*map(_count_batch, batches), strict=True)
        counts = np.array([np.concatenate(sizes), np.concatenate(targets)], np.int64)
        counts = counts if order is None else counts[:, order]
        if np.array_equal(counts[1], np.maximum(counts[0] - 1, 0)):
            counts = counts[:1]
        name = int(column_digest(counts.ravel(), counts.size)[:15], 16)
        return np.concatenate([[len(counts), all(plain), name], counts.ravel()])

    packed = cached_if_large(table.nbytes, cache, digest("token counts", key), build)
    kinds, is_plain, name = packed[:3].tolist()
    if not kinds:
        return None
    sizes, *targets = packed[3:].reshape(kinds, -1)
    return TokenCounts(sizes, targets[0] if targets else None, bool(is_plain), str(name))


def _has_nulls(column: pa.Array) -> bool:
    return bool(
        column.null_count or (is_integer_lists(column.type) and column.flatten().null_count)
    )


def _count_batch(batch: pa.RecordBatch) -> tuple[Ints, Ints, bool]:
    """Do for a batch of rows what `count_targets` does for one."""
    tokens, edges = flat_lists(batch["input_ids"])
    sizes, is_plain = np.diff(edges), tokens.dtype.kind == "i" or tokens.itemsize < 8
    lists = {
        name: flat_lists(column)
        for name, column in zip(batch.schema.names[1:], batch.columns[1:], strict=True)
        if is_integer_lists(column.type)
    }
    per_token = [name for name, (_, own) in lists.items() if np.array_equal(own, edges)]
    if len(per_token) < batch.num_columns - 1:
        return sizes, _count_otherwise(batch, sizes), False
    masks = [values for name, (values, _) in lists.items() if name in MASKS and not values.all()]
    if "labels" not in lists and not masks:
        return sizes, np.maximum(sizes - 1, 0), is_plain
    counts = np.logical_and.reduce([lists.get("labels", [tokens])[0] != IGNORED, *masks])
    return sizes, _count_true(counts, edges, 1), is_plain and not masks


def _count_true(flags: NDArray[np.bool_], edges: Ints, skipped: int) -> Ints:
    """Count the flags that are set in each list, after its first `skipped`."""
    running = np.concatenate([[0], np.cumsum(flags)])
    counts: Ints = running[edges[1:]] - running[np.minimum(edges[:-1] + skipped, edges[1:])]
    return counts


def _count_otherwise(batch: pa.RecordBatch, sizes: Ints) -> Ints:
    """Count targets where labels are not one a token, but a class or a translation."""
    labels = batch["labels"] if "labels" in batch.schema.names else pa.nulls(0)
    if _is_number(labels.type):
        return np.asarray(labels.to_numpy(zero_copy_only=False) != IGNORED, np.int64)
    counts, unknown = np.zeros(len(batch), np.int64), np.arange(len(batch))
    if is_integer_lists(labels.type):
        values, edges = flat_lists(labels)
        counts = _count_true(values != IGNORED, edges, 0)
        unknown = np.flatnonzero(np.diff(edges) == sizes)
    rows = zip(batch.take(unknown).to_pylist(), sizes[unknown].tolist(), strict=True)
    counts[unknown] = [count_targets(row, 0, size) for row, size in rows]
    return counts


def content_digest(
    batches: Callable[[], Iterable[pa.Table]], size: int, cache: Path, key: str
) -> str:
    """Name some rows by all their values, however they are stored."""

    def build() -> NDArray[np.uint8]:
        hasher = hashlib.sha256()
        for table in batches():
            for name in sorted(table.column_names):
                hasher.update(name.encode())
                _add(hasher, table[name].combine_chunks())
        return np.frombuffer(hasher.digest(), np.uint8)

    return cached_if_large(size, cache, digest("content", key), build).tobytes().hex()


def _add(hasher: Any, array: pa.Array) -> None:
    hasher.update(array.is_valid().to_numpy(zero_copy_only=False).tobytes())
    array, kind = array.drop_null(), array.type
    if pa.types.is_struct(kind):
        for field in array.flatten():
            _add(hasher, field)
    elif kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        _, offsets, data = (array := array.cast(pa.large_binary())).buffers()
        edges = np.frombuffer(offsets, np.int64)[array.offset : array.offset + len(array) + 1]
        hasher.update(np.diff(edges).tobytes())
        hasher.update(data[edges[0] : edges[-1]] if len(array) and data else b"")
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind):
        hasher.update(array.value_lengths().to_numpy().astype("<i8").tobytes())
        _add(hasher, array.flatten())
    elif _is_number(kind):
        hasher.update(array.to_numpy(zero_copy_only=False).astype("<f8").tobytes())
    else:
        hasher.update(repr(array.to_pylist()).encode())


def cached_if_large(
    size: int, cache: Path, key: str, build: Callable[[], NDArray[Any]]
) -> NDArray[Any]:
    return cached_array(cache, key, lambda: [build()]) if size >= _CACHED_FROM else build()
