"""A pack: byte strings in small compressed blocks, so that any one of them is quick to read.

blocks    each a zstd frame: the end of each of its rows (uint32), then the rows
table     the first row and the offset of each block, and of the end (uint64)
notes     JSON, the writer's own
footer    the table's entries, the notes' bytes, and the format (uint64)
"""

import struct
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from io import FileIO
from itertools import accumulate
from typing import IO, NamedTuple

from stepfeed.storage.compression import compress_frame, decompress_frame

FORMAT = 1
# Deflate looks no further back than this, so a pack is about as small as a zlib file.
_BLOCK_BYTES = 32 << 10
_FOOTER = struct.Struct("<3Q")


class Directory(NamedTuple):
    first_rows: "array[int]"
    offsets: "array[int]"
    notes: bytes

    @property
    def rows(self) -> int:
        return self.first_rows[-1]


def write_pack(file: IO[bytes], rows: Iterable[bytes], notes: Callable[[], bytes]) -> None:
    """`notes` is called after the last row."""
    table = [0, 0]
    for block in _in_blocks(rows):
        ends = struct.pack(f"<{len(block)}I", *accumulate(map(len, block)))
        size = file.write(compress_frame(b"".join([ends, *block])))
        table += table[-2] + len(block), table[-1] + size
    file.write(struct.pack(f"<{len(table)}Q", *table))
    file.write((text := notes()) + _FOOTER.pack(len(table), len(text), FORMAT))


@lru_cache(maxsize=4096)
def read_directory(path: str) -> Directory:
    """A path must always stand for the same pack. Raises OSError or ValueError."""
    with FileIO(path) as file:
        end = file.seek(-_FOOTER.size, 2)
        entries, note_bytes, version = _FOOTER.unpack(file.read(_FOOTER.size))
        if version != FORMAT or not 16 <= (size := 8 * entries + note_bytes) <= end:
            raise ValueError("it is not a pack")
        file.seek(end - size)
        table = array("Q", struct.unpack(f"<{entries}Q", file.read(8 * entries)))
        return Directory(table[::2], table[1::2], file.read(note_bytes))


def read_pack(path: str, rows: Iterable[int]) -> list[bytes]:
    """Return some rows; quickest if they are in order. Raises OSError or ValueError."""
    first_rows, offsets, _ = read_directory(path)
    found, block, first, stop = [], b"", 0, 0
    with FileIO(path) as file:
        for row in rows:
            if not first <= row < stop:
                number = bisect_right(first_rows, row) - 1
                first, stop = first_rows[number : number + 2]
                file.seek(offsets[number])
                block = decompress_frame(file.read(offsets[number + 1] - offsets[number]))
            at, base = 4 * (row - first), 4 * (stop - first)
            begin = int.from_bytes(block[at - 4 : at], "little") if at else 0
            found.append(block[base + begin : base + int.from_bytes(block[at : at + 4], "little")])
    return found


def _in_blocks(rows: Iterable[bytes]) -> Iterator[list[bytes]]:
    block: list[bytes] = []
    size = 0
    for row in rows:
        if block and size + len(row) > _BLOCK_BYTES:
            yield block
            block, size = [], 0
        block.append(row)
        size += 4 + len(row)
    if block:
        yield block
