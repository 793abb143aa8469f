"""Records that a program holds -> a store of their tokens, kept in the cache like a file's."""

import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from typing import Any

from stepfeed.indexing.cache import digest
from stepfeed.indexing.catalog import Catalog, write_listing
from stepfeed.indexing.formats.blocks import Block, held_block, in_batches
from stepfeed.indexing.indexed import as_store, resolved, settings_key
from stepfeed.indexing.settings import IndexSettings
from stepfeed.stores.protocol import Store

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
    from stepfeed.indexing.formats.columnar import table_batches, table_block
    from stepfeed.indexing.shapes import needed_columns

    row = 0
    for records in batches:
        if hasattr(records, "column_names"):
            table = records.select(needed_columns(records.column_names, settings))
            yield from map(table_block, table_batches(table, row))
        else:
            sized = ((place, record, _size(record)) for place, record in enumerate(records, row))
            yield from (held_block(batch, size, size) for batch, size in in_batches(sized, "row"))
        row += len(records)


def _size(record: Any, depth: int = 3) -> int:
    """Guess a record's bytes, which is enough to keep batches small."""
    if depth and isinstance(record, dict | list | tuple):
        values = list(record.values()) if isinstance(record, dict) else record
        if (values and not isinstance(values[0], int)) or isinstance(record, dict):
            return 16 + sum(_size(value, depth - 1) for value in values)
    return sys.getsizeof(record)
