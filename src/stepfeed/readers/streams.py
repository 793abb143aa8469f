"""A file's text as UTF-8, whatever its compression, encoding and line ends."""

import bz2
import codecs
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from stepfeed.errors import DataError
from stepfeed.formats.paths import suffix_of
from stepfeed.readers import blocks
from stepfeed.readers.blocks import Batch, Block, too_large, where

_MARKS = (  # UTF-32 first, since its mark begins with that of UTF-16
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def _open_zstd(file: BinaryIO) -> Any:
    import pyarrow as pa

    return pa.CompressedInputStream(file, "zstd")


_COMPRESSIONS: tuple[tuple[bytes, Callable[[BinaryIO], Any]], ...] = (
    (rb"\x1f\x8b", gzip.open),
    (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _open_zstd),
    (rb"BZh[1-9]1AY&SY", bz2.open),
    (rb"\xfd7zXZ\x00", lzma.open),
)


class TextStream:
    """Reads a file once, from its start. `head` is the first chunk, to tell the format by."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self._file = file
        self._counted = 0
        magic = file.read(10)
        file.seek(0)
        unpack = next((how for mark, how in _COMPRESSIONS if re.match(mark, magic)), None)
        self._source = unpack(file) if unpack else file  # kept, as Arrow's would close the file
        self.raw_head, chunks = _peek(self._read())
        # Where the text begins in the file, if it lies there as it is and can be fetched again.
        self._start = None if unpack else 0
        if encoding := _wide_encoding(self.raw_head, suffix_of(path)):
            chunks, self._start = self._transcode(chunks, encoding), None
        self.head, chunks = _peek(chunks)
        if self.head.startswith(codecs.BOM_UTF8):
            self.head = next(chunks).removeprefix(codecs.BOM_UTF8)
            chunks = chain([self.head], chunks)
            self._start = None if self._start is None else len(codecs.BOM_UTF8)
        if b"\r" in self.head[:-1] and b"\n" not in self.head:  # the line ends of old Macs
            self.head, self._start = self.head.replace(b"\r", b"\n"), None
            chunks = (chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n") for chunk in chunks)
        self.chunks = chunks

    def progress(self) -> int:
        """Return the bytes taken from the disk since the last call."""
        before, self._counted = self._counted, self._file.tell()
        return self._counted - before

    def cut(self, last_end: Callable[[bytes], int]) -> Iterator[tuple[int, bytes]]:
        """Yield runs of whole records, each with its first line's number.

        `last_end` says where the last record that ends in a chunk does so, or gives 0.
        """
        line, size = 1, 0
        pieces: list[bytes] = []
        for chunk in self.chunks:
            end = last_end(chunk)
            if end:
                text = b"".join([*pieces, memoryview(chunk)[:end]])
                yield line, text
                line, size, pieces = line + _count_lines(text), 0, []
            pieces.append(chunk[end:])
            size += len(chunk) - end
            if size > blocks.MAX_RECORD_BYTES:
                raise too_large(where(self.path, "line", line))
        if size:
            yield line, b"".join(pieces)

    def blocks(
        self, last_end: Callable[[bytes], int], parse: Callable[[int, bytes], Batch]
    ) -> Iterator[Block]:
        """Yield runs of whole records, unparsed, so that parsing is left to the workers."""
        offset = self._start
        for line, text in self.cut(last_end):
            if offset is None:
                yield Block(partial(_parse_held, parse, line, text), self.progress(), len(text))
            else:
                span = (self.path, offset, len(text))
                yield Block(partial(_parse_span, parse, line, *span), len(text))
                offset += len(text)

    def _read(self) -> Iterator[bytes]:
        try:
            while chunk := self._source.read(blocks.BLOCK_BYTES):
                yield chunk
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise DataError(
                f"{where(self.path)} is damaged or cut short ({error}): copy or download it again"
            ) from error

    def _transcode(self, chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
        try:
            for text in codecs.iterdecode(chunks, encoding, "surrogatepass"):
                yield text.encode(errors="surrogatepass")
        except UnicodeError as error:
            raise DataError(
                f"{where(self.path)} begins as {encoding.upper()}, but is not that throughout "
                f"({error}): save it as UTF-8"
            ) from error


def last_line_end(chunk: bytes) -> int:
    return chunk.rfind(b"\n") + 1


def not_utf8(error: UnicodeError) -> str:
    """Say what is wrong with bytes that would not decode, or decoded only to escapes."""
    found = error.object[error.start]  # type: ignore[attr-defined]
    byte = found if isinstance(found, int) else ord(found) & 0xFF
    return f"the byte 0x{byte:02X} is not UTF-8 (if the file is in another encoding, convert it)"


def _count_lines(text: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))  # quicker than count


def _peek(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    head = next(chunks, b"")
    return head, chain([head], chunks)


def _wide_encoding(head: bytes, suffix: str) -> str | None:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if suffix == ".bin":  # 16-bit tokens look just like it
        return None
    # With no mark, UTF-16 shows by the zero beside each Latin letter, digit and sign.
    even, odd = head[0:512:2], head[1:512:2]
    for zeros, others, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if zeros.count(0) > len(zeros) / 4 + others.count(0) * 8:
            return encoding
    return None


def _parse_held(parse: Callable[[int, bytes], Batch], line: int, text: bytes) -> list[Batch]:
    return [parse(line, text)]


def _parse_span(
    parse: Callable[[int, bytes], Batch], line: int, path: Path, offset: int, length: int
) -> list[Batch]:
    with path.open("rb") as file:
        file.seek(offset)
        return [parse(line, file.read(length))]
