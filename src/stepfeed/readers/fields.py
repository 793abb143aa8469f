"""Finds a record's fields and a table's columns by their dotted names, in any letter case."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from stepfeed._forms import ANSWERS
from stepfeed._settings import LATER_FIELDS, ReadSettings
from stepfeed.collate.tokens import LABEL_FIELDS
from stepfeed.errors import BadRecordError

MISSING: Any = object()
LIST_FIELDS = ("input_ids", "messages", "tools", *LABEL_FIELDS)
# ShareGPT's and Alpaca's columns, and those that may lie beside any chat.
CHAT_FIELDS = (
    *(name for names in LATER_FIELDS for name in names),
    *("input", "history", "system", "chat_template_kwargs", "functions", "prompt", "kto_tag"),
)


def find_field(record: Any, name: str) -> Any:
    """Return a field of a mapping, an item of a list or an attribute of an object; or MISSING.

    >>> find_field({"Meta": {"tags": ["a", "b"]}}, "meta.tags.1")
    'b'
    """
    if isinstance(record, dict | Mapping) and (key := match_name(record, name)) is not None:
        return record[key]
    value = record
    for part in name.split("."):
        if isinstance(value, Mapping) and (key := match_name(value, part)) is not None:
            value = value[key]
        elif isinstance(value, list | tuple | np.ndarray) and part.isdecimal():
            value = value[int(part)] if int(part) < len(value) else MISSING
        elif type(value).__module__ == "builtins" or part.startswith("__"):
            return MISSING
        else:
            name = part if hasattr(value, part) else match_name(dir(value), part) or part
            value = getattr(value, name, MISSING)
    return value


def has_fields(record: Any, names: Sequence[str]) -> bool:
    return isinstance(record, Mapping) and all(find_field(record, n) is not MISSING for n in names)


def match_name(names: Any, name: str) -> str | None:
    """Return the one of `names` that is `name`, but for letter case and outer spaces."""
    if name in names:
        return name
    matches = [key for key in names if str(key).strip().casefold() == name.casefold()]
    if len(matches) > 1:
        raise BadRecordError(f"{name!r} could be any of the fields {matches}: name one exactly")
    return str(matches[0]) if matches else None


def lacks(wanted: str, record: Mapping[str, Any]) -> str:
    """Say that a record lacks a field, and list those that it has."""
    names = []
    for key, value in record.items():
        inner = value if isinstance(value, Mapping) and value else None
        names += [f"{key}.{part}" for part in inner] if inner else [key]
    listed = ", ".join(f"{name!r:.60}" for name in names[:30]) or "none"
    return f"there is no field {wanted} (the fields are {listed}{', ...' * (len(names) > 30)})"


def columns_for(names: Iterable[str], columns: Sequence[str]) -> list[str]:
    """Return the columns of a table in which fields with these dotted names may lie."""
    roots = {part.casefold() for name in names for part in (name, name.split(".")[0])}
    return [column for column in columns if str(column).strip().casefold() in roots]


def needed_columns(columns: Sequence[str], settings: ReadSettings) -> list[str]:
    """Return the columns that are worth reading: all, if an error will have to list them."""
    if settings.only_field is not None:
        return columns_for([settings.only_field], columns) or list(columns)
    wanted = [name for names in settings.wanted_fields for name in names]
    others = [*settings.columns, *(settings.keep or ())]
    lacks_one = not all(columns_for([name], columns) for name in others)
    if settings.keep_text or lacks_one or not columns_for(wanted, columns):
        return list(columns)
    if settings.field != "text" or columns_for(["messages", "prompt"], columns):
        others += CHAT_FIELDS
    if settings.field == "text":  # for the notice that they are not used
        others += ANSWERS
    return columns_for([*wanted, *LIST_FIELDS, *others], columns)


def parse_json(value: Any) -> Any:
    """Return what some bytes say in JSON; anything else, as it is."""
    try:
        return json.loads(value) if isinstance(value, bytes) else value
    except (ValueError, RecursionError):
        return value
