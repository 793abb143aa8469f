"""A file's bytes, decompressed if its magic number says so."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO

from stepfeed.errors import DataError
from stepfeed.storage.file import File

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_LONG_WINDOWS = {int(zstd.DecompressionParameter.window_log_max): 31}  # as `zstd --long=31` writes
_FRAME_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.checksum_flag: 1,
    zstd.CompressionParameter.compression_level: 6,  # on board planes, also quicker to read than 3
}


class CutShortError(DataError):
    """A file ends too soon. Its writer may yet finish it."""

    @classmethod
    def of(cls, file: File) -> "CutShortError":
        return cls(f"{file} is cut short: wait until it is written, copy it again, or remove it")


class _Streams:
    """Reads streams that follow each other. `lzma.open` and `bz2.open` end in silence at padding
    or damage between two of them."""

    def __init__(self, new: Callable[[], Any], file: BinaryIO) -> None:
        self._new, self._file, self._stream = new, file, new()

    def read(self, size: int) -> bytes:
        output = b""
        while len(output) < size:
            data = b""
            if self._stream.eof:
                data = self._stream.unused_data
                while not (data := data.lstrip(b"\0")):
                    if not (data := self._file.read(size)):
                        return output
                self._stream = self._new()
            elif self._stream.needs_input and not (data := self._file.read(size)):
                raise EOFError("it ends inside a stream")
            output += self._stream.decompress(data, size - len(output))
        return output


_COMPRESSIONS: dict[str, tuple[bytes, Callable[[BinaryIO], Any]]] = {
    "gzip": (rb"\x1f\x8b", gzip.open),
    "zstd": (
        rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
        partial(_Streams, partial(zstd.ZstdDecompressor, options=_LONG_WINDOWS)),
    ),
    "bzip2": (rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", partial(_Streams, bz2.BZ2Decompressor)),
    "xz": (rb"\xfd7zXZ\x00", partial(_Streams, lzma.LZMADecompressor)),
}


def compression_of(start: bytes) -> str | None:
    return next(
        (name for name, (magic, _) in _COMPRESSIONS.items() if re.match(magic, start)), None
    )


def decompressed(file: File, stream: BinaryIO, size: int) -> tuple[bool, Iterator[bytes]]:
    """Return whether an open file is compressed, and its content in chunks of `size` bytes."""
    name = compression_of(stream.read(16))
    stream.seek(0)
    if name is None:
        return False, iter(partial(stream.read, size), b"")

    def chunks() -> Iterator[bytes]:
        try:
            yield from iter(partial(_COMPRESSIONS[name][1](stream).read, size), b"")
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise DataError(
                f"{file} is damaged or cut short ({error}): copy or download it again"
            ) from error

    return True, chunks()


def deflated(start: bytes) -> bool:
    """Return whether some first bytes may be gzip's or zlib's. Text may pass for the latter."""
    is_zlib = len(start) > 1 and start[0] & 0x8F == 8 and int.from_bytes(start[:2]) % 31 == 0
    return is_zlib or compression_of(start) == "gzip"


def inflated(file: File, stream: BinaryIO) -> BinaryIO:
    """Return the content of an open file of zlib or gzip streams."""
    return io.BufferedReader(_Inflater(file, stream), 1 << 16)


class _Inflater(io.RawIOBase):
    def __init__(self, file: File, stream: BinaryIO) -> None:
        self._file, self._stream = file, stream
        self._new = partial(zlib.decompressobj, zlib.MAX_WBITS | 32)  # by either header
        self._state = self._new()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            state = self._state
            left = state.unused_data if state.eof else state.unconsumed_tail
            data = left or self._stream.read(1 << 16)
            if state.eof:
                if not data:
                    return 0
                state = self._state = self._new()
            try:
                output = state.decompress(data, len(buffer))
            except zlib.error as error:
                raise DataError(
                    f"{self._file} is damaged ({error}): copy it again, or remove it"
                ) from error
            if output:
                buffer[: len(output)] = output
                return len(output)
            if not (data or state.eof):
                raise CutShortError.of(self._file)


def compress_frame(content: bytes) -> bytes:
    """Return one zstd frame, with a checksum."""
    return zstd.compress(content, options=_FRAME_OPTIONS)


def decompress_frame(frame: bytes) -> bytes:
    """Raises ValueError if the frame is damaged."""
    try:
        return zstd.decompress(frame)
    except zstd.ZstdError as error:
        raise ValueError(str(error)) from error
