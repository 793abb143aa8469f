"""Opens anything with a length and an index: a list, an array, a torch dataset."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from stepfeed.collate.tokens import MASKS, count_targets, ids_of, is_token_sample
from stepfeed.errors import DataError, SettingError
from stepfeed.indexing.cache import cached_array, digest
from stepfeed.indexing.fingerprints import column_digest, samples_digest, spread_rows
from stepfeed.indexing.measures import How, measure
from stepfeed.indexing.settings import IndexSettings
from stepfeed.indexing.shapes import (
    MISSING,
    BadRecordError,
    Shape,
    find_field,
    find_shape,
    wanted_fields,
)
from stepfeed.stores.protocol import Store
from stepfeed.stores.sequence import Constant, SequenceStore, TokenSequenceStore

_ROWS_A_BATCH = 1024
_ROWS_IN_FINGERPRINT = 1024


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
    # Other kinds of sequence may be slow to read, or give something new at each reading.
    is_plain = type(data) in (list, tuple, range, np.ndarray, np.memmap) and key is None
    probes = spread_rows(len(data), _ROWS_IN_FINGERPRINT if is_plain else 0)
    store.fingerprint = digest(
        len(store),
        key,
        column_digest(store.sizes, len(store)),
        samples_digest(_head(data[row]) for row in probes.tolist()),
    )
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
        if isinstance(first, Mapping) and first.keys() & {"labels", *MASKS}:
            tokens.count = count_targets
        tokens.find_column, store = store.find_column, tokens
    store.sizes, store.sized_by = sizes, settings.sizes
    return store


def _by_position(data: Any, source: str) -> Any:
    if hasattr(data, "iloc"):  # pandas indexes by label, or by column
        return data.to_dict("records") if data.ndim == 2 else data.to_list()
    if isinstance(data, bytes) or (isinstance(data, Mapping) and 0 not in data):
        raise SettingError(
            f"source {source!r}: a {type(data).__name__} is not a sequence of samples: give a "
            "list with one item for each sample"
        )
    return data


def _head(sample: Any) -> Any:
    """Keep a fingerprint quick where each sample is a large array."""
    return sample.flat[:4096] if isinstance(sample, np.ndarray) else sample


def _scanned(data: Any, settings: IndexSettings, key: str | None) -> TokenSequenceStore:
    store = TokenSequenceStore(data, settings.source, key)
    if isinstance(data, np.ndarray) and data.ndim == 2:
        store.sizes = Constant(data.shape[1])
        return store

    def scan() -> NDArray[Any]:
        return _sizes_and_targets(store, settings.source)

    sizes, targets = cached_array(settings.cache, key, scan) if key else scan()
    store.sizes = sizes
    if np.any(targets != np.maximum(sizes - 1, 0)):
        store.count, store.whole_targets = count_targets, targets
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
