"""Opens a Hugging Face dataset, loaded or saved to disk, by its Arrow columns."""

import json
import sys
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from stepfeed._types import Ints
from stepfeed.collate.tokens import MASKS, count_targets
from stepfeed.errors import DataError, SettingError
from stepfeed.indexing import tables
from stepfeed.indexing.cache import digest
from stepfeed.indexing.fingerprints import column_digest, samples_digest, spread_rows
from stepfeed.indexing.sequences import needs_indexing, open_sequence, with_given_sizes
from stepfeed.indexing.settings import IndexSettings
from stepfeed.stores.arrow import TableRows, TableTokenStore, is_integer_lists
from stepfeed.stores.mapped import map_file
from stepfeed.stores.protocol import Store
from stepfeed.stores.sequence import SequenceStore, TokenSequenceStore

_ROWS_A_BATCH = 1024
_ROWS_IN_FINGERPRINT = 32
# Features whose stored form means nothing until the `datasets` library decodes it.
_DECODED_FEATURES = ("Audio", "Image", "Json", "Nifti", "Pdf", "Video")


@dataclass(frozen=True)
class _Dataset:
    table: pa.Table
    order: Ints | None  # the table's rows that are left after a shuffle, select or filter
    shown: list[str]  # the columns of a sample
    key: str  # changes with the data, but also when it is loaded in another way
    loaded: Any = None  # the library's own object

    def __len__(self) -> int:
        return len(self.table if self.order is None else self.order)


def is_dataset(data: object) -> bool:
    library = sys.modules.get("datasets")  # if it is not loaded, nothing can be one of its objects
    kinds = (getattr(library, name, None) for name in ("Dataset", "DatasetDict"))
    return any(kind and isinstance(data, kind) for kind in kinds)


def open_dataset(data: Any, settings: IndexSettings, executor: Executor | None = None) -> Store:
    """Return a store over a `Dataset`, or over the folder that `save_to_disk` wrote."""
    if isinstance(data, dict):
        data = data[_only_split(list(data), settings.source, "dataset[{!r}]")]
    if not isinstance(data, Path) and data.format["type"] == "custom":
        return open_sequence(data, settings, executor)  # its transform may do anything
    dataset = _saved(data, settings.source) if isinstance(data, Path) else _loaded(data)
    if not len(dataset):
        raise DataError(f"source {settings.source!r} has no samples: give it some, or remove it")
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


def _only_split(splits: list[str], source: str, example: str) -> str:
    if len(splits) != 1:
        raise SettingError(
            f"source {source!r} has the splits {splits}: give one of them, such as "
            + example.format(splits[0] if splits else "train")
        )
    return splits[0]


def _loaded(data: Any) -> _Dataset:
    order = None
    if data._indices is not None:
        order = data._indices.column(0).to_numpy().view(np.int64)
    shows_all = data.format["output_all_columns"]
    shown = data.column_names if shows_all else list(data.format["columns"])
    return _Dataset(data.data.table, order, shown, digest(data._fingerprint, shown), data)


def _saved(folder: Path, source: str) -> _Dataset:
    """Map the files ourselves, since the library takes seconds to import, if it is there at all."""
    try:
        if (listing := folder / "dataset_dict.json").exists():
            splits = json.loads(listing.read_bytes())["splits"]
            folder /= _only_split(splits, source, "the folder {!r} in it")
        state = json.loads((folder / "state.json").read_bytes())
        paths = [folder / entry["filename"] for entry in state["_data_files"]]
        features = json.dumps(json.loads((folder / "dataset_info.json").read_bytes())["features"])
        parts = [pa.ipc.open_stream(map_file(path)).read_all() for path in paths]
        table = pa.concat_tables(parts) if parts else pa.table({})
        table.validate()
        _check_ends(paths)
        versions = [(path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
        shown = None if state.get("_output_all_columns") else state.get("_format_columns")
        shown = table.select(shown or table.column_names).column_names
    except SettingError:
        raise
    except (OSError, ValueError, LookupError, TypeError, pa.ArrowException) as error:
        raise DataError(
            f"source {source!r}: {folder} is not a whole saved dataset ({type(error).__name__}: "
            f"{error!s:.200}): copy or save it again"
        ) from error
    is_encoded = any(f'"_type": "{feature}"' in features for feature in _DECODED_FEATURES)
    key = digest(state.get("_fingerprint"), versions, shown)
    return _Dataset(table, None, shown, key, _load(folder, source) if is_encoded else None)


def _check_ends(paths: list[Path]) -> None:
    """A stream that is cut between two batches reads without complaint."""
    for path in paths:
        if map_file(path)[-8:].to_pybytes() != b"\xff\xff\xff\xff\0\0\0\0":
            raise ValueError(f"{path.name} is cut short")


def _load(folder: Path, source: str) -> Any:
    try:
        from datasets import load_from_disk
    except ImportError:
        raise SettingError(
            f"source {source!r} has images, audio or other encoded columns: install the "
            "`datasets` package to decode them"
        ) from None
    return load_from_disk(str(folder))


def _token_table(dataset: _Dataset, settings: IndexSettings) -> pa.Table | None:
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
    dataset: _Dataset, table: pa.Table, settings: IndexSettings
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
        store.count, store.whole_targets = count_targets, counts.targets
    return store


def _gives_own_sizes(store: SequenceStore, settings: IndexSettings) -> bool:
    """Return whether `sizes` only names a column of the tokens' lengths."""
    column = store.column(settings.sizes) if isinstance(settings.sizes, str) else None
    is_same = isinstance(store.sizes, np.ndarray) and np.array_equal(column, store.sizes)  # type: ignore[arg-type]
    store.sized_by = settings.sizes if is_same else None
    return is_same


def _indexed(dataset: _Dataset, settings: IndexSettings, executor: Executor | None) -> Store:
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
