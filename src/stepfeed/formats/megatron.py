"""Opens Megatron's `.bin` and `.idx` pairs where they lie. Each sequence is a sample."""

import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np

from stepfeed._digest import digest
from stepfeed.errors import DataError, StoreError
from stepfeed.formats.fingerprints import file_digest
from stepfeed.indexing.settings import IndexSettings
from stepfeed.storage.mapping import map_file
from stepfeed.stores.tokens import TokenShard, TokenStore

# The magic, the version, the type of a token, and the counts of sequences and document edges.
_HEADER = struct.Struct("<9sQBQQ")
_MAGIC, _OLD_MAGIC = b"MMIDIDX\0\0", b"TNTIDX\0\0"
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_FLOAT_TYPES = (6, 7)
_MEND = "Copy or build the pair again"


class MegatronStore(TokenStore):
    def __init__(self, pairs: Sequence["_Pair"]) -> None:
        fingerprint = digest("megatron", [pair.fingerprint for pair in pairs])
        super().__init__([pair.count for pair in pairs], partial(_map, pairs), fingerprint)
        self._pairs = pairs

    def origin(self, row: int, /) -> str:
        shard, sequence = self.shard_of(row)
        return f"{self._pairs[shard].index}, sequence {sequence}"


def is_megatron(path: Path) -> bool:
    """Return whether a file is named like one of a pair."""
    return path.suffix == ".idx" or (path.suffix == ".bin" and path.with_suffix(".idx").exists())


def open_megatron(paths: Sequence[Path], settings: IndexSettings) -> MegatronStore:
    """Return a store over the pairs that `paths` name, by either file or both."""
    if strays := [path for path in paths if path.suffix not in (".idx", ".bin")]:
        raise DataError(
            f"source {settings.source!r} has {strays[0]} among Megatron's files: choose them with "
            "a glob, such as *.idx"
        )
    indexes = dict.fromkeys(path.with_suffix(".idx") for path in paths)
    try:
        store = MegatronStore([_Pair.open(index) for index in indexes])
    except OSError as error:
        raise StoreError(f"source {settings.source!r}: {error}") from error
    if not len(store):
        raise DataError(f"source {settings.source!r} has no samples: {paths[0]} lists no sequence")
    return store


@dataclass(frozen=True)
class _Pair:
    index: Path
    tokens: Path
    dtype: str
    count: int
    file_sizes: tuple[int, int]
    fingerprint: str

    @classmethod
    def open(cls, index: Path) -> Self:
        tokens = index.with_suffix(".bin")
        with index.open("rb") as file:
            dtype, count = _read_header(index, file)
            needed = _bytes_needed(file, count, np.dtype(dtype).itemsize)
        if not tokens.is_file():
            raise DataError(f"{index} has no {tokens.name} beside it: keep the two together")
        if (found := tokens.stat().st_size) != needed:
            raise DataError(
                f"{tokens} has {found:,} bytes, but {index.name} describes {needed:,}: it is cut "
                f"short, or they do not belong together. {_MEND}"
            )
        file_sizes = index.stat().st_size, found
        return cls(
            index, tokens, dtype, count, file_sizes, file_digest(index) + file_digest(tokens)
        )


def _read_header(index: Path, file: BinaryIO) -> tuple[str, int]:
    """Return the type of a token and the number of sequences."""
    header = file.read(_HEADER.size)
    if header.startswith(_OLD_MAGIC):
        raise DataError(f"{index} is in the old 'lazy' format: build it with --dataset-impl mmap")
    if not header.startswith(_MAGIC):
        raise DataError(f"{index} is not a Megatron index: it begins with {header[:9]!r}")
    if len(header) < _HEADER.size:
        raise DataError(f"{index} is cut short. {_MEND}")
    _, version, code, count, edges = _HEADER.unpack(header)
    if version != 1:
        raise DataError(f"{index} has format version {version}, and only 1 is known. {_MEND}")
    if code not in _TYPES:
        kind = "floating-point numbers" if code in _FLOAT_TYPES else f"the unknown type {code}"
        raise DataError(f"{index} holds {kind}, not tokens: build it with an integer type")
    size, expected = os.fstat(file.fileno()).st_size, _HEADER.size + 12 * count + 8 * edges
    if size not in (expected, expected + count):  # a multimodal index adds a byte a sequence
        raise DataError(
            f"{index} has {size:,} bytes, but its header describes {expected:,}: it is damaged, "
            f"or is fairseq's format of the same name. {_MEND}"
        )
    return _TYPES[code], count


def _bytes_needed(file: BinaryIO, count: int, token_size: int) -> int:
    """Return where the last sequence ends."""
    if not count:
        return 0
    file.seek(_HEADER.size + 4 * count - 4)
    length = int.from_bytes(file.read(4), "little", signed=True)
    file.seek(_HEADER.size + 12 * count - 8)
    return int.from_bytes(file.read(8), "little", signed=True) + length * token_size


def _map(pairs: Sequence[_Pair], shard: int) -> TokenShard:
    pair = pairs[shard]
    index, tokens = map_file(pair.index), map_file(pair.tokens)
    if (len(index), len(tokens)) != pair.file_sizes:
        raise StoreError(f"{pair.index} changed while it was in use: start again")
    return TokenShard(
        tokens=np.frombuffer(tokens, pair.dtype),
        lengths=np.frombuffer(index, "<i4", pair.count, _HEADER.size),
        offsets=np.frombuffer(index, "<i8", pair.count, _HEADER.size + 4 * pair.count),
        name=str(pair.index),
    )
