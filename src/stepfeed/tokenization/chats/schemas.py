"""Gives a tool and its calls back the types that a table took, where its schema leaves no doubt."""

from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from stepfeed.tokenization.chats.template import Message

_HOLD_SCHEMAS = ("function", "parameters", "items")


def restore_types(tools: list[Any], messages: list[Message]) -> bool:
    """Mend the tools and the calls in place, and return whether any has changed."""
    before = list(tools)
    tools[:] = map(_schema, tools)
    has_changed = tools != before
    functions = [tool.get("function", tool) for tool in tools if isinstance(tool, dict)]
    schemas = {str(f.get("name")): f.get("parameters") for f in functions if isinstance(f, dict)}
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        function = call["function"]
        if isinstance(given := function["arguments"], str):
            function["arguments"] = _encoded_once(given)
        else:
            function["arguments"] = _typed(given, schemas.get(function["name"]))
        has_changed = has_changed or repr(function["arguments"]) != repr(given)
    return has_changed


def _encoded_once(arguments: str) -> str:
    """Some programs call `json.dumps` on arguments that are JSON already."""
    inner = arguments
    while inner.startswith('"') and (parsed := _parsed(inner, str)) != inner:
        inner = parsed
    return inner if inner.lstrip().startswith("{") else arguments


def _schema(value: Any) -> Any:
    """A frame or a CSV that was made of a Hugging Face dataset has parts of it as JSON."""
    if not isinstance(value := _parsed(value, dict), dict):
        return value
    schema = value | {key: _schema(value[key]) for key in _HOLD_SCHEMAS if key in value}
    if isinstance(properties := _parsed(value.get("properties"), dict), dict):
        schema["properties"] = {name: _schema(each) for name, each in properties.items()}
    return schema


def _typed(value: Any, schema: Any) -> Any:
    """Arrow and pandas make floats of integers that share a column with a float or a gap.

    >>> _typed([5.0, 5.5], {"type": "array", "items": {"type": "integer"}})
    [5, 5.5]
    """
    if not isinstance(schema, dict):
        return value
    kind = schema.get("type")
    if kind in ("integer", ["integer", "null"]) and isinstance(value, float):
        return int(value) if value.is_integer() else value
    if kind in ("object", "array"):
        value = _parsed(value, dict if kind == "object" else list)
    if isinstance(value, list):
        return [_typed(each, schema.get("items")) for each in value]
    if isinstance(value, dict) and isinstance(properties := schema.get("properties"), dict):
        return {name: _typed(each, properties.get(name)) for name, each in value.items()}
    return value


def _parsed(value: Any, kind: type) -> Any:
    if isinstance(value, str):
        with suppress(ValueError, TypeError):
            if isinstance(parsed := from_json(value), kind):
                return parsed
    return value
