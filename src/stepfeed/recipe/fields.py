"""The forms that `Source.field` may take."""

import reprlib
from collections.abc import Mapping
from typing import Annotated, Any

from stepfeed._forms import CLASSES, FORMS, Form, form_of
from stepfeed.recipe.values import TEXT, checked
from stepfeed.tokenization.classes import class_name


def _field(value: Any) -> Any:
    if isinstance(value, str) and value:
        return value
    form = form_of(value)
    if form is None or not all(isinstance(value[part], str) for part in form.parts):
        forms = ", ".join(f"{{{', '.join(each.parts)}}}" for each in FORMS)
        raise ValueError(
            f"must be a field's name, or give a name for each part of one of {forms}, not "
            f"{reprlib.repr(value)}"
        )
    if CLASSES not in value:
        return dict(value)
    if form.kind != "class":
        raise ValueError(f"has `{CLASSES}`, which goes only with {{text, label}}: remove it")
    return {**value, CLASSES: _classes(value[CLASSES])}


def _classes(given: Any) -> list[str | None]:
    given = given.tolist() if hasattr(given, "tolist") else given
    names = list(map(class_name, given)) if isinstance(given, list | tuple) else []
    if not names or None in names or len(set(names)) < len(names):
        raise ValueError(
            f"needs `{CLASSES}` to list each class once, such as [negative, positive], not "
            f"{reprlib.repr(given)}"
        )
    return names


def _schema(form: Form) -> dict[str, Any]:
    names = {"type": ["string", "number", "boolean"]}
    classes = {CLASSES: {"type": "array", "items": names, "minItems": 1, "uniqueItems": True}}
    return {
        "type": "object",
        "properties": dict.fromkeys(form.parts, TEXT) | (classes if form.kind == "class" else {}),
        "required": list(form.parts),
        "additionalProperties": False,
    }


FieldName = Annotated[str | Mapping[str, Any], *checked(_field, TEXT, *map(_schema, FORMS))]
