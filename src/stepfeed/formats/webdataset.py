"""Opens WebDataset's tar shards where they lie. The index holds one number for each sample."""

import tarfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from stepfeed._digest import digest
from stepfeed._types import Floats, Ints
from stepfeed.errors import DataError, StoreError
from stepfeed.formats.fingerprints import file_digest
from stepfeed.indexing.cache import cached_array
from stepfeed.indexing.pool import ProcessPool, usable_cores
from stepfeed.indexing.progress import progress_bar
from stepfeed.indexing.settings import IndexSettings
from stepfeed.sources.measures import parse_json
from stepfeed.stores.protocol import Column, Store
from stepfeed.stores.tar import Member, TarStore, damaged, members
from stepfeed.tokenization.shapes import find_field

_FORMAT = 1
_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ\0": "xz",
    b"BZh91AY": "bzip2",
}
_ROWS_A_BATCH = 256
_BYTES_WORTH_PROCESSES = 2**26


class WebDatasetStore(TarStore):
    def __init__(
        self, paths: Sequence[Path], settings: IndexSettings, executor: Executor | None
    ) -> None:
        self._paths = paths = [path.absolute() for path in paths]  # the program may chdir
        self._cache, self._source = settings.cache.absolute(), settings.source
        versions = [_version_of(path) for path in paths]
        self.cache_key = digest("webdataset", _FORMAT, versions, file_digest(paths[0]))
        table = cached_array(self._cache, self.cache_key, lambda: [self._join_tables(executor)])
        counts, file_sizes, digests = table[: 3 * len(paths)].reshape(3, -1)
        fingerprint = digest("webdataset", digests.tolist(), counts.tolist())
        super().__init__(paths, counts, file_sizes, table[3 * len(paths) :], fingerprint)

    def column(self, name: str, /) -> Column | None:
        """Read a number from one small file of each sample, and leave the others unread."""

        def join() -> Floats:
            return np.concatenate(self._of_each_shard(name, None))

        numbers = cached_array(self._cache, digest(self.cache_key, name), lambda: [join()])
        return None if np.isnan(numbers.min()) else numbers  # the samples will show what is wrong

    def _join_tables(self, executor: Executor | None) -> Ints:
        """Return each shard's sample count, size and digest, and then every sample's place."""
        tables = self._of_each_shard(None, executor)
        counts = [len(table) - 2 for table in tables]
        sizes, digests = np.array([table[:2] for table in tables]).T
        return np.concatenate([counts, sizes, digests, *(table[2:] for table in tables)])

    def _of_each_shard(self, name: str | None, executor: Executor | None) -> list[NDArray[Any]]:
        sizes = [path.stat().st_size for path in self._paths]
        with ExitStack() as stack:
            advance = stack.enter_context(progress_bar(self._source, sum(sizes)))
            if executor is None and len(sizes) > 1 and sum(sizes) >= _BYTES_WORTH_PROCESSES:
                executor = stack.enter_context(ProcessPool(min(usable_cores(), len(sizes))))
            work = partial(_shard_array, self._cache, name)
            done = (executor.map if executor else map)(work, self._paths)
            arrays = []
            for size, array in zip(sizes, done, strict=True):
                advance(size)
                arrays.append(array)
        return arrays


def open_webdataset(
    paths: Sequence[Path], settings: IndexSettings, executor: Executor | None = None
) -> Store:
    """Return a store over tar shards. With a `field`, its text or tokens are indexed instead."""
    try:
        store = WebDatasetStore(paths, settings, executor)
    except OSError as error:
        raise StoreError(f"source {settings.source!r}: {error}") from error
    if settings.field in ("text", None):
        return store
    from stepfeed.indexing.memory import index_records

    def batches() -> Iterator[list[Any]]:
        for first in range(0, len(store), _ROWS_A_BATCH):
            samples = store.read(np.arange(first, min(first + _ROWS_A_BATCH, len(store))))
            yield [_with_json_parsed(sample) for sample in samples]

    return index_records(batches, store.fingerprint, settings, executor)


def _with_json_parsed(sample: dict[str, Any]) -> dict[str, Any]:
    return {k: parse_json(v) if k.endswith("json") else v for k, v in sample.items()}


def _version_of(path: Path) -> tuple[str, int, int]:
    status = path.stat()
    return path.name, status.st_size, status.st_mtime_ns


def _shard_array(cache: Path, name: str | None, path: Path) -> NDArray[Any]:
    """Return one shard's table, or its numbers of some name. Either is kept for the next time."""
    key = digest("tar", _FORMAT, _version_of(path), file_digest(path), name)
    build = partial(_scan, path) if name is None else partial(_numbers, name, path)
    return np.array(
        cached_array(cache, key, lambda: [build()])
    )  # a copy frees the mapping's descriptor


def _scan(path: Path) -> Ints:
    """Return a shard's size, a digest of its listing, and the place of each sample."""
    begins, listing = [], []
    with path.open("rb") as file:
        for files in _samples(file):
            begins.append(files[0].header)
            listing.append([(member.key, member.extension, member.size) for member in files])
        size = file.seek(0, 2)
    if not begins:
        raise DataError(
            f"{path} holds no samples: its files must be named KEY.EXTENSION, such as 0001.jpg"
        )
    return np.array([size, int(digest(listing, file_digest(path))[:15], 16), *begins], np.int64)


def _numbers(name: str, path: Path) -> Floats:
    """Return the number with a dotted name in each sample; NaN where there is none."""
    numbers = []
    with path.open("rb") as file:
        for files in _samples(file):
            fields = {
                member.extension: parse_json(member.read(file))
                for member in files
                if f"{name.lower()}.".startswith(f"{member.extension}.")
            }
            value = find_field(fields, name)
            numbers.append(
                value if isinstance(value, int | float) and abs(value) < 1e308 else np.nan
            )
    return np.array(numbers, np.float64)


def _samples(file: BinaryIO) -> Iterator[list[Member]]:
    """Yield the files of each sample, and refuse a shard that would give broken ones."""
    start = file.read(tarfile.BLOCKSIZE)
    for magic, compression in _COMPRESSIONS.items():
        if start.startswith(magic):
            raise DataError(
                f"{file.name} is compressed with {compression}, so it cannot be read in place: "
                "decompress it to a plain .tar"
            )
    size, last_end = file.seek(0, 2), 0
    seen: dict[str, set[str]] = {}
    for key, group in groupby(members(file, 0, size), lambda member: member.key):
        files = list(group)
        extensions = {member.extension for member in files}
        if len(extensions) < len(files):
            raise DataError(f"{file.name} has a file of sample {key!r} twice: pack it again")
        if key in seen and seen[key].isdisjoint(extensions):
            raise DataError(
                f"{file.name}: the files of sample {key!r} are not next to each other: pack it "
                "with tar --sort=name"
            )
        seen[key], last_end = extensions, files[-1].begin + files[-1].size
        yield files
    file.seek(max(size - tarfile.BLOCKSIZE, last_end + -last_end % tarfile.BLOCKSIZE))
    if file.read() != bytes(tarfile.BLOCKSIZE):
        raise damaged(file, size, "it has no end marker, so it is cut short")
