"""The samples of a tar archive, found by its headers."""

import re
import tarfile
from collections.abc import Iterator
from itertools import groupby
from typing import BinaryIO, NamedTuple

from stepfeed.errors import DataError
from stepfeed.storage.compression import compression_of

_METADATA = re.compile(r"(\./)?__[^/]*__(/|\Z)")  # such as __MACOSX__/ or __index__
_MOST_HEADER_BYTES = 2**20  # for one long name or extended header
_ONLY_TIMES = re.compile(rb"(\d+ [acm]time=[\d.]+\n)+")  # in an extended header
_PARSING_ERRORS = (
    tarfile.TarError,
    ValueError,
    IndexError,
    OverflowError,
    MemoryError,
    RecursionError,
)


class _Entry(NamedTuple):
    name: str
    is_file: bool  # with all its bytes in one place
    begin: int  # of its bytes
    size: int
    following: int  # the place of the next entry
    is_folder: bool = False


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
    for header, entry in _entries(file, begin, end):
        folder, slash, name = entry.name.rpartition("/")
        stem, dot, extension = name.partition(".")
        if entry.is_folder or not (stem and dot) or _METADATA.match(entry.name):
            continue
        if not entry.is_file:
            raise DataError(
                f"{file.name}: {entry.name!r} is a link or a special file, and cannot be read in "
                "place: pack it with tar --dereference --hard-dereference, without --sparse"
            )
        key = folder + slash + stem
        yield Member(key, extension.lower(), header, entry.begin, entry.size)


def _entries(file: BinaryIO, place: int, end: int) -> Iterator[tuple[int, _Entry]]:
    """Unlike `tarfile` alone, never take damage for the end, and read on past joined archives."""
    while place < end:
        file.seek(place)
        block = file.read(tarfile.BLOCKSIZE)
        if block and not block[0] and not any(block):
            place += tarfile.BLOCKSIZE
            continue
        try:
            entry = _plain_entry(file, place, block) or _any_entry(file, place, block)
        except _PARSING_ERRORS as error:
            raise _damaged(file, place, f"{error!s:.80}") from None
        if entry.size < 0 or not place < entry.following <= end:
            raise _damaged(file, place, f"{entry.name!r:.80} is cut short")
        yield place, entry
        place = entry.following


def _plain_entry(file: BinaryIO, place: int, block: bytes) -> _Entry | None:
    """Return an ordinary file with a short name, several times as fast as `tarfile` does."""
    if block[156:157] == tarfile.XHDTYPE:  # Python writes one for each time with a fraction
        size, records = _size_in(block), file.read(tarfile.BLOCKSIZE).rstrip(b"\0")
        if size != len(records) or not _ONLY_TIMES.fullmatch(records):
            return None
        place += 2 * tarfile.BLOCKSIZE
        block = file.read(tarfile.BLOCKSIZE)
    if block[156:157] != tarfile.REGTYPE or (size := _size_in(block)) is None:
        return None
    name = block[:100].partition(b"\0")[0].decode("utf-8", "surrogateescape")
    begin = place + tarfile.BLOCKSIZE
    return _Entry(name, True, begin, size, begin + _padded(size))


def _size_in(block: bytes) -> int | None:
    """Return the size in a header that is whole, and has no prefix to its name."""
    if len(block) < tarfile.BLOCKSIZE or block[345]:
        return None
    checksum = sum(block) - sum(block[148:156]) + 8 * ord(" ")
    is_plain = block[148:155] == b"%06o\0" % checksum and block[124:135].isdigit()
    return int(block[124:135], 8) if is_plain and block[135] in b"\0 " else None


def _padded(size: int) -> int:
    return size + -size % tarfile.BLOCKSIZE


def _any_entry(file: BinaryIO, place: int, block: bytes) -> _Entry:
    first = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    if not first.isfile() and not 0 <= first.size <= _MOST_HEADER_BYTES:
        raise ValueError(f"a header claims {first.size:,} bytes")
    file.seek(place)
    archive = tarfile.TarFile(fileobj=file, encoding="utf-8")
    if (entry := archive.next()) is None:
        raise ValueError("a header is followed by no file")
    is_file = entry.isfile() and not entry.issparse()
    return _Entry(entry.name, is_file, entry.offset_data, entry.size, archive.offset, entry.isdir())


def _damaged(file: BinaryIO, place: int, reason: str) -> DataError:
    return DataError(f"{file.name} is damaged at byte {place:,} ({reason}): copy or pack it again")


def samples(file: BinaryIO) -> Iterator[list[Member]]:
    """Yield the files of each sample, and refuse a shard that would give broken ones."""
    if compression := compression_of(file.read(tarfile.BLOCKSIZE)):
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
    file.seek(max(size - tarfile.BLOCKSIZE, _padded(last_end)))
    if file.read() != bytes(tarfile.BLOCKSIZE):
        raise _damaged(file, size, "it has no end marker, so it is cut short")
