"""What Hugging Face's features mean in an Arrow table: objects kept as JSON, and named classes."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pyarrow as pa
from pydantic_core import from_json

from stepfeed.readers.fields import find_field


def python_values(column: Any) -> list[Any]:
    """Return a column's values, with whatever is of Arrow's JSON type parsed, at any depth."""
    values: list[Any] = column.to_pylist()
    return list(map(decode, values)) if (decode := _decoder(column.type)) else values


def python_records(table: Any) -> list[dict[str, Any]]:
    """Return a table's rows, parsed in the same way."""
    return parsed_records(table.to_pylist(), table.schema)


def parsed_records(records: list[Any], schema: Any) -> list[dict[str, Any]]:
    return list(map(decode, records)) if (decode := _decoder(pa.struct(schema))) else records


def holds_json(kind: Any) -> bool:
    return _decoder(kind) is not None


def class_names(schema: Any, name: str) -> tuple[str, ...]:
    """Return the names of a `ClassLabel`, by their numbers; none for any other field."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        feature = find_field(json.loads(schema.metadata[b"huggingface"])["info"]["features"], name)
        if feature["_type"] == "ClassLabel":
            return tuple(map(str, feature["names"]))
    return ()


def _decoder(kind: Any) -> Callable[[Any], Any] | None:
    """Return None for a type with no JSON in it, whose values need no pass."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return _parsed
    if pa.types.is_struct(kind):
        if inner := {field.name: found for field in kind if (found := _decoder(field.type))}:
            return lambda value: value and value | {n: each(value[n]) for n, each in inner.items()}
    elif hasattr(kind, "value_field") and (item := _decoder(kind.value_type)):
        return lambda values: values and list(map(item, values))
    return None


def _parsed(text: str | None) -> Any:
    try:
        return text and from_json(text)
    except ValueError:  # Arrow does not check it
        return text
