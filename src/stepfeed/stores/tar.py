"""WebDataset's tar shards as a store: neighbouring files with one base name are a sample."""

import re
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from stepfeed._types import Ints
from stepfeed.errors import DataError, StoreError
from stepfeed.stores.protocol import Column
from stepfeed.stores.sequence import Constant

_METADATA = re.compile(r"(\./)?__[^/]*__(/|\Z)")  # such as __MACOSX__/ or __index__
_MOST_HEADER_BYTES = 2**20  # for one long name or extended header
_PARSING_ERRORS = (
    tarfile.TarError,
    ValueError,
    IndexError,
    OverflowError,
    MemoryError,
    RecursionError,
)


class Member(NamedTuple):
    """One file of a sample."""

    key: str
    extension: str
    header: int  # where its entry begins
    begin: int  # where its bytes do
    size: int

    def read(self, file: BinaryIO) -> bytes:
        file.seek(self.begin)
        return file.read(self.size)


def members(file: BinaryIO, begin: int, end: int) -> Iterator[Member]:
    """Yield the files of samples whose entries lie between two places of an open shard."""
    for entry in _entries(file, begin, end):
        folder, slash, name = entry.name.rpartition("/")
        stem, dot, extension = name.partition(".")
        if entry.isdir() or not (stem and dot) or _METADATA.match(entry.name):
            continue
        if not entry.isfile() or entry.issparse():
            raise DataError(
                f"{file.name}: {entry.name!r} is a link or a special file, and cannot be read in "
                "place: pack it with tar --dereference --hard-dereference, without --sparse"
            )
        key = folder + slash + stem
        yield Member(key, extension.lower(), entry.offset, entry.offset_data, entry.size)


def _entries(file: BinaryIO, place: int, end: int) -> Iterator[tarfile.TarInfo]:
    """Unlike `tarfile` alone, never take damage for the end, and read on past joined archives."""
    while place < end:
        file.seek(place)
        block = file.read(tarfile.BLOCKSIZE)
        if block and not block.strip(b"\0"):
            place += tarfile.BLOCKSIZE
            continue
        try:
            entry, following = _entry(file, place, block)
        except _PARSING_ERRORS as error:
            raise damaged(file, place, f"{error!s:.80}") from None
        if entry.size < 0 or not place < following <= end:
            raise damaged(file, place, f"{entry.name!r:.80} is cut short")
        yield entry
        place = following


def _entry(file: BinaryIO, place: int, block: bytes) -> tuple[tarfile.TarInfo, int]:
    """Return the entry that begins with `block`, and the place of the next one."""
    first = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    if not first.isfile() and not 0 <= first.size <= _MOST_HEADER_BYTES:
        raise ValueError(f"a header claims {first.size:,} bytes")
    file.seek(place)
    archive = tarfile.TarFile(fileobj=file, encoding="utf-8")
    if (entry := archive.next()) is None:
        raise ValueError("a header is followed by no file")
    return entry, archive.offset


def damaged(file: BinaryIO, place: int, reason: str) -> DataError:
    return DataError(f"{file.name} is damaged at byte {place:,} ({reason}): copy or pack it again")


class TarStore:
    """Gives `{"__key__": ..., "__url__": ..., extension: bytes, ...}`, as WebDataset does."""

    def __init__(
        self, paths: Sequence[Path], counts: Ints, file_sizes: Ints, begins: Ints, fingerprint: str
    ) -> None:
        """`begins` has the place of every sample in its shard."""
        self.sizes: Column = Constant(1)
        self.fingerprint = fingerprint
        self._paths = paths
        self._first_rows = np.concatenate([[0], np.cumsum(counts)])
        self._file_sizes = file_sizes
        self._begins = begins

    def __len__(self) -> int:
        return len(self._begins)

    def read(self, rows: Ints, /) -> Sequence[Any]:
        return [self._sample(row) for row in rows.tolist()]

    def targets(self, rows: Ints, starts: Ints, stops: Ints, /) -> Ints:
        return stops - starts

    def origin(self, row: int, /) -> str:
        sample = self._sample(row, with_files=False)
        return f"{sample['__url__']}, key {sample['__key__']!r}"

    def _sample(self, row: int, *, with_files: bool = True) -> dict[str, Any]:
        if not 0 <= row < len(self):
            raise DataError(f"there is no row {row} among {len(self):,} rows")
        shard = int(self._first_rows.searchsorted(row, side="right")) - 1
        path, size = self._paths[shard], int(self._file_sizes[shard])
        end = size if row + 1 == self._first_rows[shard + 1] else int(self._begins[row + 1])
        try:
            with path.open("rb") as file:
                is_same = file.seek(0, 2) == size
                found = list(members(file, int(self._begins[row]), end)) if is_same else []
                files = {member.extension: member.read(file) for member in found if with_files}
        except OSError as error:
            raise StoreError(f"cannot read {path}: {error}") from error
        if len({member.key for member in found}) != 1:
            raise StoreError(f"{path} changed while it was in use: start again to index it anew")
        return {"__key__": found[0].key, "__url__": str(path), **files}
