"""A file's bytes, decompressed if its magic number says so."""

import bz2
import gzip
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
