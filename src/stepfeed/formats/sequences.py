"""Opens anything with a length and an index: a list, an array, a torch dataset."""

import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from stepfeed._digest import digest
from stepfeed.collate.tokens import count_targets, has_labels, ids_of, is_token_sample
from stepfeed.errors import DataError, SettingError
from stepfeed.formats.fingerprints import column_digest, samples_digest, spread_rows
from stepfeed.indexing.cache import cached_array
from stepfeed.indexing.settings import IndexSettings
from stepfeed.sources.measures import How, measure
from stepfeed.stores.protocol import Store
from stepfeed.stores.sequence import Constant, SequenceStore, TokenSequenceStore
from stepfeed.tokenization.shapes import (
    MISSING,
    BadRecordError,
    Shape,
    find_field,
    find_shape,
    wanted_fields,
)

_ROWS_A_BATCH = 1024
_PLAIN = (list, tuple, range, np.ndarray, np.memmap)
_PROBES_OF_PLAIN, _PROBES_OF_OTHERS = 1024, 32  # rows that go into a fingerprint


def open_sequence(data: Any, settings: IndexSettings, executor: Executor | None = None) -> Store:
    """Return a store over `data`. Text is tokenized; other samples stay as they are.

    Data with a string as its `fingerprint` attribute is measured once, and not at every start.
    """
    data = _by_position(data, settings.source)
    if not len(data):
        raise DataError(f"source {settings.source!r} has no samples: give it some, or remove it")
    own_key = getattr(data, "fingerprint", None)
    key = digest(own_key, len(data)) if isinstance(own_key, str) else None
    store = SequenceStore(data, settings.source, key)
    first = store.sample(0)
    if needs_indexing(first, settings):
        return _indexed(store, settings, executor)
    store.looks_like_tokens = is_token_sample(first)
    if settings.sizes is not None:
        store = with_given_sizes(store, first, settings)
    elif store.looks_like_tokens:
        store = _scanned(data, settings, key)
    else:
        _refuse_batch_of_one(first, settings.source)
    probes = () if key else _probes(store, was_scanned=settings.sizes is None)
    sizes = column_digest(store.sizes, len(store))
    store.fingerprint = digest(len(store), key, sizes, samples_digest(probes))
    return store


def needs_indexing(first: Any, settings: IndexSettings) -> bool:
    """Return whether samples like `first` are text to tokenize, or hold the field asked for."""
    if settings.field is None or (
        settings.field in ("text", "input_ids") and is_token_sample(first)
    ):
        return False
    if settings.field != "text":
        try:
            return find_shape([first], settings).kind != "record"
        except BadRecordError as error:
            raise DataError(f"source {settings.source!r}, row 0: {error}") from None
    if settings.tokenizer is None or settings.sizes is not None:
        return False
    if isinstance(first, Mapping):
        fields = wanted_fields(settings)
        return any(find_field(first, names[0]) is not MISSING for names in fields)
    return isinstance(first, str) or (
        isinstance(first, list) and find_shape([first], settings) == Shape("chat")
    )


def with_given_sizes(store: SequenceStore, first: Any, settings: IndexSettings) -> SequenceStore:
    """Apply `settings.sizes`. Integers are tokens only if their size is their number."""
    sizes = measure(store, cast(How, settings.sizes), settings, whole=True)
    if is_token_sample(first) and sizes[np.zeros(1, np.int64)] == len(ids_of(first)):
        tokens = TokenSequenceStore(store.data, settings.source, store.cache_key)
        in_sight = store.data if type(store.data) in (list, tuple) else [first]
        tokens.has_labels = any(map(has_labels, in_sight)) or None
        tokens.find_column, store = store.find_column, tokens
    store.sizes, store.sized_by = sizes, settings.sizes
    return store


def _by_position(data: Any, source: str) -> Any:
    if hasattr(data, "iloc"):  # pandas indexes by label, or by column
        return data.to_dict("records") if data.ndim == 2 else data.to_list()
    if (arrow := sys.modules.get("pyarrow")) and isinstance(data, arrow.Table | arrow.RecordBatch):
        from stepfeed.stores.arrow import TableRows

        return TableRows(arrow.table(data))  # Arrow indexes by column
    if isinstance(data, bytes) or (isinstance(data, Mapping) and 0 not in data):
        raise SettingError(
            f"source {source!r}: a {type(data).__name__} is not a sequence of samples: give a "
            "list with one item for each sample"
        )
    return data


def _refuse_batch_of_one(first: Any, source: str) -> None:
    """A tokenizer's `return_tensors` makes these, and each would count as 1 token."""
    shape = tuple(getattr(ids_of(first), "shape", ())) if isinstance(first, Mapping) else ()
    if len(shape) == 2 and shape[0] == 1:
        raise DataError(
            f"source {source!r}, row 0 has `input_ids` of shape {shape}: drop the first "
            "dimension, or give `sizes` and a `collate`"
        )


def _probes(store: SequenceStore, *, was_scanned: bool) -> Iterator[Any]:
    """Yield the samples that go into a fingerprint.

    A dataset that runs the user's code may be slow, or give something new at each reading. It is
    probed only if all of it has been read anyway, and counts only if two readings agree.
    """
    count = _PROBES_OF_PLAIN if type(store.data) in _PLAIN else _PROBES_OF_OTHERS
    rows = spread_rows(len(store), count).tolist()
    if _runs_no_code(store.data):
        for sample in map(store.sample, rows):
            yield sample.flat[:4096] if isinstance(sample, np.ndarray) else sample  # to be quick
    elif was_scanned and store.looks_like_tokens:
        readings = {samples_digest(ids_of(store.sample(row)) for row in rows) for _ in range(2)}
        if len(readings) == 1:
            yield from readings


def _runs_no_code(data: Any) -> bool:
    """Return whether data only holds its samples, as lists and torch's own containers do."""
    kind, torch = type(data), sys.modules.get("torch")
    if kind in _PLAIN or torch is None:
        return kind in _PLAIN
    if kind is torch.utils.data.Subset:
        return _runs_no_code(data.dataset)
    if kind is torch.utils.data.ConcatDataset:
        return all(map(_runs_no_code, data.datasets))
    return kind in (torch.Tensor, torch.utils.data.TensorDataset)


def _scanned(data: Any, settings: IndexSettings, key: str | None) -> TokenSequenceStore:
    store = TokenSequenceStore(data, settings.source, key)
    if isinstance(data, np.ndarray) and data.ndim == 2:
        store.sizes = Constant(data.shape[1])
        return store

    def scan() -> NDArray[Any]:
        return _sizes_and_targets(store, settings.source)

    sizes, targets = (
        cached_array(settings.cache, key, lambda: [scan().ravel()]).reshape(2, -1)
        if key
        else scan()
    )
    store.sizes = sizes
    if np.any(targets != np.maximum(sizes - 1, 0)):
        store.has_labels, store.whole_targets = True, targets
    return store


def _sizes_and_targets(store: SequenceStore, source: str) -> NDArray[np.int64]:
    counts = np.empty((2, len(store)), np.int64)
    for row in range(len(store)):
        if not is_token_sample(sample := store.sample(row)):
            raise DataError(
                f"source {source!r}, row {row} is {sample!r:.60}, but row 0 is tokens: give every "
                "sample as a list or array of integers"
            )
        size = len(ids_of(sample))
        counts[:, row] = size, count_targets(sample, 0, size)
    return counts


def _indexed(store: SequenceStore, settings: IndexSettings, executor: Executor | None) -> Store:
    from stepfeed.indexing.memory import index_records

    def batches() -> Iterator[list[Any]]:
        for first in range(0, len(store), _ROWS_A_BATCH):
            yield list(store.read(np.arange(first, min(first + _ROWS_A_BATCH, len(store)))))

    content = store.cache_key or samples_digest(row for batch in batches() for row in batch)
    return index_records(batches, content, settings, executor)
