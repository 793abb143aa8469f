"""A name for a function of a sample, if its result can depend on nothing else."""

import builtins
import dis
import sys
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from stepfeed._digest import digest

_DEEPEST = 16
_PURE_MODULES = ("math", "re", "struct", "zlib")
# Of other modules, only what is known to touch no file, clock or generator.
_PURE = {
    "builtins": "abs all any bool bytes dict divmod enumerate filter float frozenset int "
    "isinstance len list map max min pow range reversed round set slice sorted str sum tuple zip",
    "io": "BytesIO StringIO",
    "_io": "BytesIO StringIO",
    "json": "dumps loads",
    "numpy": "all any array asarray clip count_nonzero frombuffer max mean min prod shape size sum "
    "unique where float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64",
}
# Methods by which a path in a sample leads to a file.
_OF_PATHS = {"exists", "glob", "iterdir", "open", "read_bytes", "read_text", "stat"}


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
    if isinstance(value, ModuleType) and value.__name__ in (*_PURE_MODULES, *_PURE):
        return [value.__name__, getattr(value, "__version__", "")]
    if isinstance(value, FunctionType):
        return _describe(_ingredients(value), depth - 1)
    if isinstance(value, BuiltinFunctionType | type) and _is_pure(value.__module__, value.__name__):
        return [value.__module__, value.__qualname__]
    raise _MutableError


def _ingredients(function: FunctionType) -> tuple[Any, ...]:
    names, scope = _names_used(function.__code__), vars(builtins) | function.__globals__
    values = (
        *(function.__defaults__ or ()),
        *(value for _, value in sorted((function.__kwdefaults__ or {}).items())),
        *(cell.cell_contents for cell in function.__closure__ or ()),
        *(scope.get(name) for name in sorted(names) if names[name]),
    )
    for module in (value for value in values if isinstance(value, ModuleType)):
        used = (name for name in names if name in dir(module) and not names[name])
        if not all(_is_pure(module.__name__, name) for name in used):
            raise _MutableError
    return function.__code__, values


def _names_used(code: CodeType) -> dict[str, bool]:
    """Return the names of attributes and globals, and which are globals."""
    instructions = list(dis.get_instructions(code))
    if _OF_PATHS.intersection(code.co_names) or any(
        i.opname == "IMPORT_NAME" for i in instructions
    ):
        raise _MutableError
    parts = [dict.fromkeys(code.co_names, False)]
    parts += [{i.argval: True for i in instructions if i.opname == "LOAD_GLOBAL"}]
    parts += [_names_used(value) for value in code.co_consts if isinstance(value, CodeType)]
    return {name: any(part.get(name) for part in parts) for part in parts for name in part}


def _is_pure(module: str, name: str) -> bool:
    is_ufunc = module == "numpy" and isinstance(vars(np).get(name), np.ufunc)
    return is_ufunc or module in _PURE_MODULES or name in _PURE.get(module, "").split()
