"""Names for data and functions, which change when those do."""

import dis
import hashlib
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from numbers import Integral, Real
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from stepfeed._digest import digest
from stepfeed._types import Ints
from stepfeed.stores.protocol import Column

_BLOCKS, _BLOCK_BYTES = 4, 4096
_DEEPEST = 16
# Names by which a function may reach past its sample, to files or to chance.
_OUTSIDE = {"open", "load", "loadtxt", "fromfile", "memmap", "random", "eval", "globals", "hash"}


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


def file_digest(path: Path) -> str:
    """Name a file that is too large to read at each start, by its size and a few blocks."""
    with path.open("rb", buffering=0) as file:
        if hasattr(os, "posix_fadvise"):  # or each block brings megabytes with it
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        size = file.seek(0, os.SEEK_END)
        hasher = hashlib.sha256(b"%d:" % size)
        for block in range(_BLOCKS):
            file.seek(max(size - _BLOCK_BYTES, 0) * block // (_BLOCKS - 1))
            hasher.update(file.read(_BLOCK_BYTES))
    return hasher.hexdigest()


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


class _MutableError(Exception):
    """A function uses something that may change while its code stays the same."""


def function_digest(function: Any) -> str | None:
    """Name a function by its code and the constants that it uses; None if it uses anything else."""
    try:
        return digest(sys.version, _describe(function, _DEEPEST))
    except (_MutableError, ValueError):  # the latter for a variable that is not yet set
        return None


def _describe(value: Any, depth: int) -> Any:
    if not depth:
        raise _MutableError
    if value is None or type(value) in (bool, int, float, str, bytes, slice):
        return repr(value)
    if isinstance(value, tuple | frozenset):
        parts = [_describe(part, depth - 1) for part in value]
        return parts if isinstance(value, tuple) else sorted(parts, key=str)
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, _describe(value.co_consts, depth - 1)]
    if isinstance(value, ModuleType) and _is_steady(value.__name__):
        return [value.__name__, getattr(value, "__version__", "")]
    if isinstance(value, FunctionType):
        return _describe(_ingredients(value), depth - 1)
    if isinstance(value, BuiltinFunctionType | type) and _is_steady(value.__module__ or ""):
        return [value.__module__, value.__qualname__]
    raise _MutableError


def _ingredients(function: FunctionType) -> tuple[Any, ...]:
    return (
        function.__code__,
        function.__defaults__,
        tuple(sorted((function.__kwdefaults__ or {}).items())),
        tuple(cell.cell_contents for cell in function.__closure__ or ()),
        tuple(function.__globals__.get(name) for name in sorted(_globals_used(function.__code__))),
    )


def _globals_used(code: CodeType) -> set[str]:
    instructions = list(dis.get_instructions(code))
    if _OUTSIDE.intersection(code.co_names) or any(i.opname == "IMPORT_NAME" for i in instructions):
        raise _MutableError
    inner = (_globals_used(value) for value in code.co_consts if isinstance(value, CodeType))
    return {i.argval for i in instructions if i.opname == "LOAD_GLOBAL"}.union(*inner)


def _is_steady(module: str) -> bool:
    """Return whether a module's functions give the same result for the same sample, for ever."""
    return module in ("builtins", "io", "_io", "json", "math", "numpy", "re", "struct", "zlib")
