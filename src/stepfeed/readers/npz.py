"""NumPy's `.npz`: a zip file of arrays, with the rows on the first axis of each."""

import struct
import zipfile
import zlib
from collections.abc import Iterator
from functools import lru_cache, partial
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepfeed._settings import ReadSettings
from stepfeed.errors import DataError
from stepfeed.readers import blocks
from stepfeed.readers.rows import Decoder, Layout, Row, row_blocks
from stepfeed.storage.compression import CutShortError
from stepfeed.storage.file import File

UNIT = "row"

_Field = tuple[str, str, tuple[int, ...]]  # its name, its type, and its shape in one row
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError)
_END = struct.Struct("<4s6xH10x")  # a zip file's last record: its mark, and the number of members


def marks_its_end(file: File) -> bool:
    return True


def read_rows(file: File, layout: Layout) -> Iterator[Row]:
    arrays = _load(file)
    count = _count_rows(file, arrays)
    layout["fields"] = [(name, a.dtype.str, a.shape[1:]) for name, a in arrays.items()]
    row_type = _row_type(_fields_of(layout))
    if row_type.itemsize > blocks.MAX_RECORD_BYTES:
        raise blocks.too_large(str(file), "put the rows on the first axis of each array")
    step = blocks.BLOCK_BYTES // max(row_type.itemsize, 1) + 1
    for first in range(0, count, step):
        rows = np.empty(min(step, count - first), row_type)
        for name, array in arrays.items():
            rows[name] = array[first : first + step] if array.ndim else array
        yield from (row.tobytes() for row in rows)


def decoder(layout: Layout) -> Decoder:
    return partial(_decode, _row_type(_fields_of(layout)))


def read_blocks(file: File, settings: ReadSettings) -> Iterator[blocks.Block]:
    return row_blocks(file, read_rows, decoder, UNIT)


def _fields_of(layout: Layout) -> tuple[_Field, ...]:
    return tuple((name, kind, tuple(shape)) for name, kind, shape in layout["fields"])


@lru_cache(maxsize=64)
def _row_type(fields: tuple[_Field, ...]) -> np.dtype[np.void]:
    return np.dtype([(name, np.dtype(kind), shape) for name, kind, shape in fields])


def _decode(row_type: np.dtype[np.void], row: bytes) -> dict[str, Any]:
    rows = np.frombuffer(row, row_type)
    sample = {}
    for name in row_type.names or ():
        column = rows[name].astype(rows[name].dtype.newbyteorder("="))  # an aligned copy
        sample[name] = column[0].tolist() if column.dtype.kind in "SU" else column[0]
    return sample


def _load(file: File) -> dict[str, NDArray[Any]]:
    with file.open() as stream:
        if not b"PK".startswith(stream.read(2)):
            raise DataError(f"{file} is not an .npz file: write it with numpy.savez, or remove it")
        if not zipfile.is_zipfile(stream):  # a zip file's directory comes last
            raise CutShortError.of(file)
        stream.seek(-_END.size, 2)
        mark, members = _END.unpack(stream.read())
        try:
            with zipfile.ZipFile(stream) as archive:
                if mark == b"PK\5\6" and members > len(archive.namelist()):  # no checksum covers it
                    raise zipfile.BadZipFile("its directory lacks some arrays")
                # KataGo's members have no suffix.
                return {
                    name.removesuffix(".npy"): _array(file, archive, name)
                    for name in archive.namelist()
                }
        except _DAMAGE as error:
            raise DataError(f"{file} is damaged ({error}): copy it again, or remove it") from error


def _array(file: File, archive: zipfile.ZipFile, name: str) -> NDArray[Any]:
    fix, key = "save only arrays of numbers or strings", name.removesuffix(".npy")
    try:
        with archive.open(name) as member:
            array: NDArray[Any] = np.lib.format.read_array(member, allow_pickle=False)
            if member.read(1):  # the checksum is tested only at the end
                raise zipfile.BadZipFile(f"{key!r} is longer than its header says")
    except (ValueError, MemoryError, SyntaxError, TokenError) as error:
        why = "it holds Python objects, which are never unpickled"
        why = why if "allow_pickle" in str(error) else f"{error!s:.200}"
        raise DataError(f"{file}: {key!r} cannot be read ({why}): {fix}") from error
    if array.dtype.kind not in "biufcSU":
        raise DataError(f"{file}: {key!r} has the type {array.dtype}: {fix}")
    return array


def _count_rows(file: File, arrays: dict[str, NDArray[Any]]) -> int:
    """An array with no axes, such as a game's result, belongs to every row."""
    lengths = {len(array): name for name, array in arrays.items() if array.ndim}
    if len(lengths) > 1:
        found = " and ".join(f"{name!r} has {rows:,} rows" for rows, name in lengths.items())
        raise DataError(f"{file}: {found}: give every array one entry a row on its first axis")
    if not any(array.size for array in arrays.values()):
        return 0
    return next(iter(lengths), 1)
