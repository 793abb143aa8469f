"""The files beside datatrove's tokens.

`NAME.ds` is tokens of 2 or 4 bytes. `NAME.ds.index` has the end of each document, counted in
tokens, as uint64. `NAME.ds.loss` has a byte for each token, which is 0 where it is not trained on.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from stepfeed._types import Ints
from stepfeed.errors import DataError
from stepfeed.storage.file import File
from stepfeed.storage.listing import is_file

_BESIDE = (".ds.index", ".ds.metadata", ".ds.loss")
_BYTES_A_READ = 1 << 22


def token_files(files: Sequence[File]) -> Sequence[File]:
    """Leave out the other files that a folder or a glob has brought along."""
    return [file for file in files if not file.url.endswith(_BESIDE)] or files


def index_of(file: File) -> File | None:
    if file.url.endswith(_BESIDE):
        raise DataError(f"{file} holds no tokens: name the .ds files, or their folder")
    has_index = file.url.endswith(".ds") and is_file(f"{file.url}.index")
    return File.at(f"{file.url}.index") if has_index else None


def contents(file: File, index: File, source: str) -> tuple[np.dtype[Any], int]:
    """Return the type and the number of a file's tokens, which its index settles."""
    length = int.from_bytes(index.read(max(index.size - 8, 0), 8), "little")
    if index.size % 8 or file.size not in (2 * length, 4 * length):
        raise DataError(
            f"{source} has {file.size:,} bytes, but {index.name} describes {length:,} tokens: one "
            "is cut short, or they do not belong together. Copy both again, or remove the index "
            "and set `dtype` and `eos`"
        )
    return np.dtype("<u2" if file.size == 2 * length else "<u4"), length


def document_ends(index: File) -> Iterator[Ints]:
    _refuse_masks(index.url.removesuffix(".index") + ".loss")
    last = 0
    for chunk in _chunks(index):
        ends = np.frombuffer(chunk, "<i8")
        if (np.diff(ends, prepend=last) < 0).any():
            raise DataError(f"{index} is damaged: its documents do not end in order. Copy it again")
        last = int(ends[-1])
        yield ends


def _refuse_masks(url: str) -> None:
    if is_file(url) and any(b"\0" in chunk for chunk in _chunks(File.at(url))):
        raise DataError(
            f"{File.at(url)} masks some tokens, which raw token files cannot: give records with "
            "`input_ids` and `loss_mask`, or move it away to train on every token"
        )


def _chunks(file: File) -> Iterator[bytes]:
    return (file.read(first, _BYTES_A_READ) for first in range(0, file.size, _BYTES_A_READ))
