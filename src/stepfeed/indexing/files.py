"""Files -> a store, indexing only what the cache lacks."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from stepfeed._digest import digest
from stepfeed.formats.paths import suffix_of
from stepfeed.indexing.catalog import Catalog, Entry, write_listing
from stepfeed.indexing.indexed import as_store, resolved, settings_key
from stepfeed.indexing.settings import IndexSettings
from stepfeed.indexing.stamps import Stamp, stamp_of
from stepfeed.stores.protocol import Store

# Shards are what is shared among workers and kept after a kill, so there should be many. Each is
# also a mapping at training time, so not too many.
SHARDS_AIMED_AT = 256
SHARD_BYTES = (2 << 20, 512 << 20)  # of input: the least and the most
FILES_A_GROUP = 256
MANY_FILES = 8192
GROUP_BYTES = (1 << 20, 32 << 20)  # with fewer files than that, and with more


@dataclass(frozen=True)
class _File:
    number: int
    path: Path
    stamp: Stamp
    digest: str


def open_files(
    paths: Sequence[Path], settings: IndexSettings, executor: Executor | None = None
) -> Store:
    """Return the store of some files. Its sizes are 1 unless it holds tokens."""
    settings = resolved(settings)
    paths = [path.absolute() for path in paths]
    how = settings_key(settings)
    folder = os.path.relpath(os.path.commonpath([paths[0], paths[-1]]), settings.cache)
    catalog = Catalog(settings, digest(how, settings.source, folder))
    stamps = [stamp_of(path) for path in paths]
    suffixes = [suffix_of(path) for path in paths]
    digests = [catalog.digests.recall(*file) or "" for file in zip(paths, stamps, strict=True)]
    entries = None if settings.verify else catalog.recall(digest(how, digests, suffixes))
    if entries is None:
        with catalog.alone():
            digests = catalog.digests.find(paths, stamps, executor)
            key = digest(how, digests, suffixes)
            if (entries := catalog.check(key, executor)) is None:
                catalog.digests.save()
                files = list(map(_File, range(len(paths)), paths, stamps, digests))
                entries = _index(files, catalog, settings, executor)
                write_listing(settings.cache, key, entries)
    return as_store(entries, [str(path) for path in paths], digest(digests), settings)


def _index(
    files: Sequence[_File], catalog: Catalog, settings: IndexSettings, executor: Executor | None
) -> list[Entry]:
    from stepfeed.indexing.building import build, split
    from stepfeed.indexing.tasks import Input, Task
    from stepfeed.readers.detect import read_blocks

    how = settings_key(settings)
    groups = [
        (digest(how, [(file.digest, suffix_of(file.path)) for file in group], "group"), group)
        for group in _grouped(files)
    ]
    found = {key: catalog.check(key) for key, _ in groups}
    missing = {key: group for key, group in groups if found[key] is None}
    total = sum(file.stamp.size for file in files)
    shard_bytes = min(max(total // SHARDS_AIMED_AT, SHARD_BYTES[0]), SHARD_BYTES[1])
    reading = replace(settings, tokenizer=None)  # a worker gets the tokenizer by its name
    owners: deque[str] = deque()  # the group of each task that is under way

    def tasks_of(key: str, group: list[_File]) -> Iterator[Task]:
        path, stamp = group[0].path, group[0].stamp
        # One process cuts all that is split, so a file among many is left to a worker, whole.
        if len(group) == 1 and stamp.size > max(SHARD_BYTES[0] // 2, total // 32):
            blocks = read_blocks(path, reading)
            yield from split(key, str(path), blocks, settings, shard_bytes, stamp)
        else:
            inputs = [
                Input(str(file.path), partial(read_blocks, file.path, reading), stamp=file.stamp)
                for file in group
            ]
            yield Task(key, inputs, sum(file.stamp.size for file in group))

    def tasks() -> Iterator[Task]:
        for key, group in missing.items():
            for task in tasks_of(key, group):
                owners.append(key)
                yield task

    built: dict[str, list[Entry]] = {key: [] for key in missing}
    size = sum(file.stamp.size for group in missing.values() for file in group)
    for entry in build(tasks(), size, catalog, settings, executor):
        built[owners.popleft()].append(entry)
    for key, entries in built.items():
        if entries[0].name != key:  # it was split, so no task has listed it
            write_listing(settings.cache, key, entries)
    return [
        replace(entry, first_file=group[0].number)
        for key, group in groups
        for entry in found[key] or built[key]
    ]


def _grouped(files: Sequence[_File]) -> Iterator[list[_File]]:
    """Let small files share a shard, if there are many.

    Their digests say where a group ends, so adding or changing a file leaves other groups alone.
    """
    group_bytes = GROUP_BYTES[len(files) > MANY_FILES]
    group: list[_File] = []
    for file in files:
        stands_alone = file.stamp.size > group_bytes // 4 or len(files) <= FILES_A_GROUP
        chance_to_end = max(file.stamp.size / group_bytes, 1 / FILES_A_GROUP)
        if group and stands_alone:
            yield group
            group = []
        group.append(file)
        if stands_alone or int(file.digest[:8], 16) < chance_to_end * 2**32:
            yield group
            group = []
    if group:
        yield group
