"""Opens tar shards where they lie. The index holds one number for each sample."""

import logging
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepfeed._digest import digest
from stepfeed._progress import progress_bar
from stepfeed._settings import ReadSettings
from stepfeed._types import Floats, Ints
from stepfeed.errors import DataError
from stepfeed.formats.fingerprints import sampled_digest
from stepfeed.formats.webdataset import tar
from stepfeed.indexing.cache import cached_array
from stepfeed.indexing.catalog import Catalog
from stepfeed.indexing.digests import full_digest, source_key
from stepfeed.indexing.pool import ProcessPool, usable_cores
from stepfeed.readers.fields import find_field, parse_json
from stepfeed.storage.file import File, changed_in_use
from stepfeed.stores.dataset import Dataset
from stepfeed.stores.file_list import FileList
from stepfeed.stores.protocol import Column, Constant

_FORMAT = 1
_ROWS_A_BATCH = 256
_BYTES_WORTH_PROCESSES = 2**26


class _Shard(NamedTuple):
    file: File
    digest: str  # of all its bytes; empty if the cache is read-only and lacks it

    @property
    def version(self) -> Any:
        return self.digest or (self.file.name, self.file.size, self.file.modified)


class TarStore:
    """Gives `{"__key__": ..., "__url__": ..., extension: bytes, ...}`, as WebDataset does."""

    sizes = Constant(1)

    def __init__(self, shards: list[_Shard], settings: ReadSettings) -> None:
        self._shards, self._cache, self._source = shards, settings.cache, settings.source
        versions = [shard.version for shard in shards]
        self.version = digest("webdataset", _FORMAT, versions, sampled_digest(shards[0].file))

        def join() -> Iterator[Ints]:
            """Yield each shard's sample count, size and digest, and then every sample's place."""
            tables = self._of_each_shard(None, settings.executor)
            yield np.array([len(table) - 2 for table in tables])
            yield from np.array([table[:2] for table in tables]).T
            yield from (table[2:] for table in tables)

        table = cached_array(self._cache, self.version, join)
        counts, _, digests = table[: 3 * len(shards)].reshape(3, -1)
        self._listings, self._counts = digests.tolist(), counts.tolist()
        self.fingerprint = self.fingerprint_of(shards)
        self._first_rows = np.concatenate([[0], np.cumsum(counts)])
        self._begins = table[3 * len(shards) :]

    def __len__(self) -> int:
        return len(self._begins)

    def fingerprint_of(self, first: Sized, rows: int = 0) -> str:
        """Return the fingerprint of as many of the shards as `first` has items."""
        return digest("webdataset", self._listings[: len(first)], self._counts[: len(first)])

    def file_of(self, row: int) -> int:
        return int(self._first_rows.searchsorted(row, side="right")) - 1

    def read(self, rows: Ints, /) -> Sequence[Any]:
        return [self._sample(row) for row in rows.tolist()]

    def targets(self, rows: Ints, starts: Ints, stops: Ints, /) -> Ints:
        return stops - starts

    def origin(self, row: int, /) -> str:
        sample = self._sample(row, lambda _: False)
        return f"{sample['__url__']}, key {sample['__key__']!r}"

    def column(self, name: str, /) -> Column | None:
        """Read a number from one small file of each sample, and leave the others unread."""
        build = partial(self._of_each_shard, name, None)
        numbers = cached_array(self._cache, digest(self.version, name), build)
        return None if np.isnan(numbers.min()) else numbers  # the samples will show what is wrong

    def field_reader(self, name: str, /) -> Callable[[Ints], list[Any]]:
        def is_wanted(extension: str) -> bool:  # all JSON, so that an error can list its fields
            return extension.endswith("json") or _is_in(name, extension)

        return lambda rows: [_with_json(self._sample(row, is_wanted)) for row in rows.tolist()]

    def _sample(
        self, row: int, is_wanted: Callable[[str], bool] = lambda _: True
    ) -> dict[str, Any]:
        if not 0 <= row < len(self):
            raise DataError(f"there is no row {row} among {len(self):,} rows")
        number = self.file_of(row)
        file = self._shards[number].file
        end = file.size if row + 1 == self._first_rows[number + 1] else int(self._begins[row + 1])
        try:
            with file.open() as stream:
                found = list(tar.members(stream, int(self._begins[row]), end))
                files = {m.extension: m.read(stream) for m in found if is_wanted(m.extension)}
        finally:
            self._check(number)
        if len({member.key for member in found}) != 1:
            raise changed_in_use(file)
        return {"__key__": found[0].key, "__url__": file.url, **files}

    def _check(self, number: int) -> None:
        """Refuse a shard with other bytes. One that was only touched is read once, to be sure."""
        file, known = self._shards[number]
        if (now := File.at(file.url)) == file:
            return
        if now.size != file.size or (full_digest(now) != known if known else file.has_changed()):
            raise changed_in_use(file)
        self._shards[number] = _Shard(now, known)

    def _of_each_shard(self, name: str | None, executor: Any) -> list[NDArray[Any]]:
        sizes = [shard.file.size for shard in self._shards]
        with ExitStack() as stack:
            advance = stack.enter_context(progress_bar(self._source, sum(sizes)))
            if executor is None and len(sizes) > 1 and sum(sizes) >= _BYTES_WORTH_PROCESSES:
                executor = stack.enter_context(ProcessPool(min(usable_cores(), len(sizes))))
            work = partial(_shard_array, self._cache, name)
            done = (executor.map if executor else map)(work, self._shards)
            arrays = []
            for size, array in zip(sizes, done, strict=True):
                advance(size)
                arrays.append(array)
        return arrays


def open_shards(files: Sequence[File], settings: ReadSettings) -> Dataset:
    """With a `field`, the text or tokens in it are indexed instead."""
    digests = _full_digests(files, settings)
    store = TarStore(list(map(_Shard, files, digests)), settings)
    if not len(store):
        raise _no_samples(files[0])
    known = [digest(digests)] if all(digests) else []
    file_list = FileList(files, digests.copy, store.file_of, len(store), store.fingerprint_of)
    dataset = replace(
        Dataset.of(store, settings.source), version=store.version, file_list=file_list
    )
    if settings.field not in ("text", None):
        from stepfeed.indexing.index import index_records, with_files

        dataset = index_records(partial(_parsed, store), store.fingerprint, settings, *known)
        dataset = with_files(dataset, file_list, settings)
    return replace(dataset, full_digest=known[0] if known else None)


def _full_digests(files: Sequence[File], settings: ReadSettings) -> list[str]:
    catalog = Catalog(settings, source_key("tar", settings.source, files, settings.cache))
    if not settings.verify and all(digests := list(map(catalog.digests.recall, files))):
        return digests
    if not (
        catalog.writable or catalog.digests.path.exists()
    ):  # or every start would read them all
        logging.getLogger("stepfeed").warning(
            f"stepfeed: source {settings.source!r}: the cache cannot be written, so an edit inside "
            "a shard may go unnoticed: run `stepfeed index` where it can"
        )
        return [""] * len(files)
    with catalog.alone():
        return catalog.digests.find(files, settings.executor)


def _parsed(store: TarStore) -> Iterator[list[Any]]:
    for first in range(0, len(store), _ROWS_A_BATCH):
        samples = store.read(np.arange(first, min(first + _ROWS_A_BATCH, len(store))))
        yield list(map(_with_json, samples))


def _with_json(sample: dict[str, Any]) -> dict[str, Any]:
    return {k: parse_json(v) if k.endswith("json") else v for k, v in sample.items()}


def _is_in(name: str, extension: str) -> bool:
    """Return whether a dotted name leads into the file with this extension."""
    return f"{name.lower()}.".startswith(f"{extension}.")


def _shard_array(cache: Path, name: str | None, shard: _Shard) -> NDArray[Any]:
    """Return one shard's table, or its numbers of some name. Either is kept for the next time."""

    def build() -> Iterator[NDArray[Any]]:
        yield _scan(shard.file) if name is None else _numbers(name, shard.file)
        shard.file.check()

    key = digest("tar", _FORMAT, shard.version, sampled_digest(shard.file), name)
    return np.array(cached_array(cache, key, build))  # a copy frees the mapping's descriptor


def _scan(file: File) -> Ints:
    """Return a shard's size, a digest of its listing, and the place of each sample."""
    begins, listing = [], []
    with file.open() as stream:
        for members in tar.samples(stream):
            begins.append(members[0].header)
            listing.append([(member.key, member.extension, member.size) for member in members])
    if not begins and any(file.read(0, 512)):  # it is not just an empty archive
        raise _no_samples(file)
    name = int(digest(listing, sampled_digest(file))[:15], 16)
    return np.array([file.size, name, *begins], np.int64)


def _no_samples(file: File) -> DataError:
    return DataError(
        f"{file} holds no samples: its files must be named KEY.EXTENSION, such as 0001.jpg"
    )


def _numbers(name: str, file: File) -> Floats:
    """Return the number with a dotted name in each sample; NaN where there is none."""
    numbers = []
    with file.open() as stream:
        for members in tar.samples(stream):
            wanted = (m for m in members if _is_in(name, m.extension))
            value = find_field({m.extension: parse_json(m.read(stream)) for m in wanted}, name)
            is_number = isinstance(value, int | float) and abs(value) < 1e308
            numbers.append(value if is_number else np.nan)
    return np.array(numbers, np.float64)
