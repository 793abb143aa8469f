"""Finds out what a source's records hold: text, tokens, chats, prompts, or something else."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, Literal

import numpy as np

from stepfeed.errors import DataError, SettingError
from stepfeed.indexing.settings import BUILT_IN_MEASURES, IndexSettings

Kind = Literal["text", "tokens", "chat", "pair", "record"]

MISSING: Any = object()
RECORDS_TO_LOOK_AT = 256
# What may lie beside a row of tokens, with one value for each.
PER_TOKEN_FIELDS = ("labels", "attention_mask", "loss_mask", "completion_mask", "assistant_masks")
LIST_FIELDS = ("input_ids", "messages", "tools", *PER_TOKEN_FIELDS)

_USUAL_FIELDS = (("text",), ("input_ids",), ("messages",), ("prompt", "completion"))
_KINDS_BY_NAME: dict[str, Kind] = {"input_ids": "tokens", "messages": "chat"}


class BadRecordError(DataError):
    """One record cannot be used. Whoever knows its place adds it to the message."""


@dataclass(frozen=True)
class Shape:
    """What the samples are, and the fields that hold them; none if a record is itself one."""

    kind: Kind
    names: tuple[str, ...] = ()


def wanted_fields(settings: IndexSettings) -> Sequence[tuple[str, ...]]:
    """Return the sets of fields that may hold the samples, best first."""
    field = settings.field
    if field is None:
        return ()
    if isinstance(field, str):
        return _USUAL_FIELDS if field == "text" else [(field,)]
    if set(field) != {"prompt", "completion"}:
        raise SettingError(
            f"source {settings.source!r}: field has the keys {list(field)}: give a name, or "
            "{prompt: NAME, completion: NAME}"
        )
    return [(field["prompt"], field["completion"])]


def find_shape(records: Any, settings: IndexSettings) -> Shape:
    """Return the shape of the first records of a list or an Arrow table."""
    records = _first(records)
    if settings.field is None:
        return Shape("record")
    shapes = [
        Shape(_kind_of(names, values), names)
        for names in (*wanted_fields(settings), ())
        if (values := _values(records, names))
    ]
    if settings.tokenizer is None:  # tokens beside their text need no tokenizer
        shapes.sort(key=lambda shape: shape.kind != "tokens")
    if not shapes:
        if settings.field == "text" and (settings.tokenizer is None or settings.sizes is not None):
            return Shape("record")
        fields = next((record for record in records if isinstance(record, Mapping)), {})
        wanted = " and ".join(map(repr, wanted_fields(settings)[0]))
        raise BadRecordError(f"{lacks(wanted, fields)}: set `field` to the one to train on")
    if shapes[0].kind == "tokens" or settings.tokenizer is not None:
        return shapes[0]
    if settings.sizes is not None:
        return Shape("record")
    raise SettingError(
        f"source {settings.source!r} holds text, but the recipe has no tokenizer: set `tokenizer` "
        'to a hub name, a path or "bytes", or set `field` to null to get the records as they are'
    )


def check_columns(records: Any, names: Sequence[str]) -> None:
    """Refuse a numeric field that none of the first records has: the recipe is at fault."""
    for name in names:
        if not _values(first := _first(records), (name,)):
            fields = next((record for record in first if isinstance(record, Mapping)), {})
            fix = "name one of them as `sizes`, or as the blend's `by`"
            if near := get_close_matches(name.lower(), BUILT_IN_MEASURES, n=1):
                fix += f"; for `by`, did you mean the built-in {near[0]!r}?"
            raise BadRecordError(f"{lacks(repr(name), fields)}: {fix}")


def find_field(record: Mapping[str, Any], name: str) -> Any:
    """Return the field with a dotted name in any letter case, or MISSING.

    >>> find_field({"Meta": {"tags": ["a", "b"]}}, "meta.tags.1")
    'b'
    """
    if name in record:
        return record[name]
    value: Any = record
    if (key := match_name(record, name)) is not None:
        return record[key]
    for part in name.split("."):
        if isinstance(value, Mapping) and (key := match_name(value, part)) is not None:
            value = value[key]
        elif isinstance(value, list) and part.isdecimal() and int(part) < len(value):
            value = value[int(part)]
        else:
            return MISSING
    return value


def has_fields(record: Any, names: Sequence[str]) -> bool:
    return isinstance(record, Mapping) and all(find_field(record, n) is not MISSING for n in names)


def columns_for(names: Iterable[str], columns: Sequence[str]) -> list[str]:
    """Return the columns of a table in which fields with these dotted names may lie."""
    roots = {part.casefold() for name in names for part in (name, name.split(".")[0])}
    return [column for column in columns if str(column).strip().casefold() in roots]


def table_records(table: Any, names: Iterable[str]) -> list[Any]:
    """Return the rows of an Arrow table as dicts, with only what these fields need."""
    rows: list[Any] = table.select(columns_for(names, table.column_names)).to_pylist()
    return rows


def needed_columns(columns: Sequence[str], settings: IndexSettings) -> list[str]:
    """Return the columns of a table that are worth reading: all, if in doubt."""
    wanted = [name for names in wanted_fields(settings) for name in names]
    lacks_a_number = not all(columns_for([name], columns) for name in settings.columns)
    if settings.keep_text or lacks_a_number or not columns_for(wanted, columns):
        return list(columns)
    return columns_for([*wanted, *LIST_FIELDS, *settings.columns], columns)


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


def mixed_kinds(source: str, name: str) -> DataError:
    return DataError(
        f"source {source!r} has both tokens and other records, from {name} on: give each "
        "kind a source of its own, or set `field`"
    )


def _first(records: Any) -> Any:
    first = records[:RECORDS_TO_LOOK_AT]
    return first.to_pylist() if hasattr(first, "to_pylist") else first


def _values(records: Sequence[Any], names: tuple[str, ...]) -> list[Any]:
    """Return the first of the fields `names`, from each record that has them all."""
    if not names:
        return [record for record in records if isinstance(record, str | list | tuple | np.ndarray)]
    found = ([find_field(r, name) for name in names] for r in records if isinstance(r, Mapping))
    return [values[0] for values in found if all(value is not MISSING for value in values)]


def _kind_of(names: tuple[str, ...], values: Sequence[Any]) -> Kind:
    """Take a vote, so that a bad record among the first does not decide."""
    if len(names) == 2:
        return "pair"
    if names and names[0] in _KINDS_BY_NAME:
        return _KINDS_BY_NAME[names[0]]
    votes: dict[Kind, int] = {"text": 0, "tokens": 0, "chat": 0}
    for value in values:
        if isinstance(value, str):
            votes["text"] += 1
        elif isinstance(value, list | tuple | np.ndarray) and len(value):
            votes["chat" if isinstance(value[0], Mapping) else "tokens"] += 1
    return max(votes, key=votes.__getitem__)
