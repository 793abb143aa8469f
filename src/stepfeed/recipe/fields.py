"""The forms that `Source.field` may take."""

import reprlib
from collections.abc import Mapping
from typing import Annotated, Any

from stepfeed.recipe.values import TEXT, checked


def _field(value: Any) -> Any:
    if isinstance(value, str) and value:
        return value
    parts = {"prompt", "completion"}
    if (
        isinstance(value, Mapping)
        and set(value) == parts
        and all(isinstance(value[p], str) for p in parts)
    ):
        return dict(value)
    raise ValueError(
        f"must be a field's name, or {{prompt: NAME, completion: NAME}}, not {reprlib.repr(value)}"
    )


_PROMPTED = {
    "type": "object",
    "properties": {"prompt": TEXT, "completion": TEXT},
    "required": ["prompt", "completion"],
    "additionalProperties": False,
}

FieldName = Annotated[str | Mapping[str, str], *checked(_field, TEXT, _PROMPTED)]
