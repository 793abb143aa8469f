"""Records that a program holds -> a store of their tokens, kept in the cache like a file's."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from typing import Any

from stepfeed._digest import digest
from stepfeed.indexing.catalog import Catalog, write_listing
from stepfeed.indexing.indexed import as_store, resolved, settings_key
from stepfeed.indexing.settings import IndexSettings
from stepfeed.readers.blocks import Block, held_block, in_batches
from stepfeed.stores.protocol import Store
from stepfeed.tokenization.shapes import needed_columns

_SHARD_BYTES = 256 << 20


def index_records(
    batches: Callable[[], Iterable[Any]],
    fingerprint: str,
    settings: IndexSettings,
    executor: Executor | None = None,
) -> Store:
    """Index the lists or Arrow tables that `batches` yields, unless that has been done.

    `fingerprint` must change whenever their content does.
    """
    settings = resolved(settings)
    key, name = digest(settings_key(settings), fingerprint), f"source {settings.source!r}"
    catalog = Catalog(settings, key)
    if settings.verify or (entries := catalog.recall(key)) is None:
        with catalog.alone():
            if (entries := catalog.check(key, executor)) is None:
                from stepfeed.indexing.building import build, split

                tasks = split(key, name, _blocks(batches(), settings), settings, _SHARD_BYTES)
                entries = list(build(tasks, None, catalog, settings, executor))
                write_listing(settings.cache, key, entries)
    return as_store(entries, [name], fingerprint, settings)


def _blocks(batches: Iterable[Any], settings: IndexSettings) -> Iterator[Block]:
    from stepfeed.readers.columnar import table_batches, table_block

    row = 0
    for records in batches:
        if hasattr(records, "column_names"):
            table = records.select(needed_columns(records.column_names, settings))
            yield from map(table_block, table_batches(table, row))
        else:
            trimmed = enumerate((_trimmed(record, settings) for record in records), row)
            sized = ((place, record, _size(record)) for place, record in trimmed)
            yield from (held_block(batch, size, size) for batch, size in in_batches(sized, "row"))
        row += len(records)


def _trimmed(record: Any, settings: IndexSettings) -> Any:
    """Leave out what is not needed: it may be large, or of a class that no worker knows."""
    if not isinstance(record, Mapping):
        return record
    return {name: record[name] for name in needed_columns(list(record), settings)}


def _size(record: Any, depth: int = 3) -> int:
    """Guess a record's bytes, which is enough to keep batches small."""
    if depth and isinstance(record, dict):
        return 16 + sum(_size(value, depth - 1) for value in record.values())
    if depth and isinstance(record, list) and record and not isinstance(record[0], int):
        return 16 + sum(_size(value, depth - 1) for value in record)
    return sys.getsizeof(record)
