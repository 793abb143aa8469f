"""Names for data, which change when it does. Saved states hold them, so none may ever change."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from stepfeed._types import Ints
from stepfeed.storage.file import File
from stepfeed.stores.protocol import Column

_BLOCKS, _BLOCK_BYTES = 4, 4096
_DEEPEST = 16


def spread_rows(length: int, count: int) -> Ints:
    """Return `count` evenly spaced rows, the first and last among them; all if there are fewer."""
    if length <= count:
        return np.arange(length)
    return np.arange(count) * (length - 1) // max(count - 1, 1)


def column_digest(column: Column, length: int) -> str:
    """Name a column of integers: by all of an array, and by a few of one that is read lazily."""
    values = column if isinstance(column, np.ndarray) else column[spread_rows(length, 256)]
    hasher = hashlib.sha256()
    for first in range(0, len(values), 2**20):
        hasher.update(values[first : first + 2**20].astype("<i8").tobytes())
    return hasher.hexdigest()


def sampled_digest(file: File) -> str:
    """Name a file that is too large to read at each start, by its size and a few blocks."""
    offsets = (max(file.size - _BLOCK_BYTES, 0) * k // (_BLOCKS - 1) for k in range(_BLOCKS))
    blocks = file.read_ranges([(offset, _BLOCK_BYTES) for offset in offsets])
    return hashlib.sha256(b"%d:" % file.size + b"".join(blocks)).hexdigest()


def samples_digest(samples: Iterable[Any]) -> str:
    """Name some samples by their values. Objects of other kinds all count as the same."""
    hasher = hashlib.sha256()
    for sample in samples:
        _add(hasher, sample, _DEEPEST)
    return hasher.hexdigest()


def _add(hasher: Any, value: Any, depth: int) -> None:
    if isinstance(value, str):
        value = value.encode(errors="surrogatepass")
    elif is_dataclass(value) and not isinstance(value, Mapping):
        value = {f.name: getattr(value, f.name, None) for f in fields(value) if f.compare}
    if isinstance(value, bytes):
        hasher.update(b"b%d:%s" % (len(value), value))
    elif isinstance(value, Real):
        hasher.update(b"n%r;" % (int(value) if isinstance(value, Integral) else float(value)))
    elif isinstance(value, Mapping) and depth:
        hasher.update(b"m%d:" % len(value))
        for key in sorted(value, key=str):
            _add(hasher, key, 0)
            _add(hasher, value[key], depth - 1)
    elif (numbers := _numbers(value)) is not None:
        hasher.update(b"a%r:%s" % (numbers.shape, numbers.tobytes()))
    elif isinstance(value, list | tuple | np.ndarray) and depth:
        hasher.update(b"l%d:" % len(value))
        for item in value:
            _add(hasher, item, depth - 1)
    else:
        hasher.update(b"?")


def _numbers(value: Any) -> Any:
    """Return a list, array or tensor of numbers in one fixed type; None for anything else."""
    is_list = isinstance(value, list | tuple) and value and isinstance(value[0], Real)
    if not (is_list or hasattr(value, "__array__")):
        return None
    try:
        array = np.asarray(value.cpu() if getattr(value, "is_cuda", False) else value)
    except (ValueError, TypeError, RuntimeError):  # ragged, or of a type that NumPy lacks
        return None
    kind = array.dtype.kind
    return array.astype("<f8" if kind == "f" else "<i8") if kind in "biuf" else None
