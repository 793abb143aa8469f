"""Opens a Hugging Face dataset, loaded or saved to disk, by its Arrow columns."""

import sys
from collections.abc import Iterator
from concurrent.futures import Executor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from stepfeed._digest import digest
from stepfeed.collate.tokens import MASKS
from stepfeed.errors import DataError
from stepfeed.formats import tables
from stepfeed.formats.fingerprints import column_digest, samples_digest, spread_rows
from stepfeed.formats.saved_datasets import Dataset, map_dataset, only_split
from stepfeed.formats.sequences import needs_indexing, open_sequence, with_given_sizes
from stepfeed.indexing.settings import IndexSettings
from stepfeed.storage.read_ahead import in_order
from stepfeed.stores.arrow import TableRows, TableTokenStore, is_integer_lists
from stepfeed.stores.protocol import Store
from stepfeed.stores.sequence import SequenceStore, TokenSequenceStore

_ROWS_A_BATCH = 1024
_ROWS_IN_FINGERPRINT = 32


def is_dataset(data: object) -> bool:
    library = sys.modules.get("datasets")  # if it is not loaded, nothing can be one of its objects
    kinds = (getattr(library, name, None) for name in ("Dataset", "DatasetDict"))
    return any(kind and isinstance(data, kind) for kind in kinds)


def open_dataset(data: Any, settings: IndexSettings, executor: Executor | None = None) -> Store:
    """Return a store over a `Dataset`, or over the folder that `save_to_disk` wrote."""
    if isinstance(data, dict):
        data = data[only_split(list(data), settings.source, "dataset[{!r}]")]
    if not isinstance(data, Path) and data.format["type"] == "custom":
        return open_sequence(data, settings, executor)  # its transform may do anything
    dataset = map_dataset(data, settings) if isinstance(data, Path) else _loaded(data)
    if not len(dataset):
        raise DataError(f"source {settings.source!r} has no samples: give it some, or remove it")
    with in_order(dataset.files):
        return _open(dataset, settings, executor)


def _open(dataset: Dataset, settings: IndexSettings, executor: Executor | None) -> Store:
    rows = TableRows(dataset.table.select(dataset.shown), dataset.order)
    store: SequenceStore | None = None
    if (tokens := _token_table(dataset, settings)) is not None:
        store = _token_store(dataset, tokens, settings)
    elif not needs_indexing(rows[0], settings):
        store = SequenceStore(dataset.loaded or rows, settings.source, dataset.key)
        store.fingerprint = str(len(dataset))
    if store is None:  # text, or tokens with bad records among them, to be named or skipped
        return _indexed(dataset, settings, executor)
    store.find_column = partial(tables.numeric_column, dataset.table, dataset.order)
    probes = (rows[row] for row in spread_rows(len(rows), _ROWS_IN_FINGERPRINT).tolist())
    fingerprint = digest(store.fingerprint, samples_digest(probes))
    if settings.sizes is not None and not _gives_own_sizes(store, settings):
        store = with_given_sizes(store, store.sample(0), settings)
        fingerprint = digest(fingerprint, column_digest(store.sizes, len(store)))
    store.fingerprint = fingerprint
    return store


def _loaded(data: Any) -> Dataset:
    order = None
    if data._indices is not None:
        order = data._indices.column(0).to_numpy().view(np.int64)
    shows_all = data.format["output_all_columns"]
    shown = data.column_names if shows_all else list(data.format["columns"])
    return Dataset(data.data.table, order, shown, digest(data._fingerprint, shown), data)


def _token_table(dataset: Dataset, settings: IndexSettings) -> pa.Table | None:
    """Return the columns of a token sample, with its tokens as `input_ids`, if it is one."""
    table, field = dataset.table.select(dataset.shown), settings.field
    is_usual = field in ("text", "input_ids", None)
    if not (is_usual or isinstance(field, str)):
        return None
    tokens = tables.find_column(table, "input_ids" if is_usual else str(field))
    if tokens is None or not is_integer_lists(tokens.type):
        return None
    if is_usual and "input_ids" in table.column_names:
        return table
    beside = {name: table[name] for name in ("labels", *MASKS) if name in table.column_names}
    return pa.table({"input_ids": tokens, **beside})


def _token_store(
    dataset: Dataset, table: pa.Table, settings: IndexSettings
) -> TokenSequenceStore | None:
    """Return None if a value is missing."""
    key = digest(dataset.key, settings.field)
    counts = tables.count_tokens(table, dataset.order, settings.cache, key)
    if counts is None:
        return None
    rows = TableRows(table, dataset.order)
    is_as_loaded = dataset.loaded is not None and table.column_names == dataset.shown
    samples = dataset.loaded if is_as_loaded else rows
    others = [field for field in table.schema if field.name not in ("input_ids", "labels")]
    extras = {field.name for field in others if tables.is_numeric(field.type)}
    store: TokenSequenceStore
    if counts.is_plain and extras <= {"attention_mask"}:
        store = TableTokenStore(samples, rows, settings.source, key)
    else:  # default collation must see each sample, to bring its other fields along
        store = TokenSequenceStore(samples, settings.source, key)
    store.sizes, store.fingerprint = counts.sizes, counts.digest
    if counts.targets is not None:
        store.has_labels, store.whole_targets = True, counts.targets
    return store


def _gives_own_sizes(store: SequenceStore, settings: IndexSettings) -> bool:
    """Return whether `sizes` only names a column of the tokens' lengths."""
    column = store.column(settings.sizes) if isinstance(settings.sizes, str) else None
    is_same = isinstance(column, np.ndarray) and np.array_equal(column, np.asarray(store.sizes))
    store.sized_by = settings.sizes if is_same else None
    return is_same


def _indexed(dataset: Dataset, settings: IndexSettings, executor: Executor | None) -> Store:
    from stepfeed.indexing.memory import index_records

    def batches() -> Iterator[pa.Table]:
        rows = TableRows(dataset.table)
        for first in range(0, len(dataset), _ROWS_A_BATCH):
            if dataset.order is None:
                yield dataset.table.slice(first, _ROWS_A_BATCH)
            else:
                yield rows.take(dataset.order[first : first + _ROWS_A_BATCH])

    content = tables.content_digest(batches, dataset.table.nbytes, settings.cache, dataset.key)
    return index_records(batches, content, settings, executor)
