"""The forms of `field` that name several parts of a record."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

# Samples of two sequences: chosen and rejected, or an encoder's and a decoder's.
Twofold = Literal["preference", "translation"]


class Form(NamedTuple):
    kind: Literal["pair", "class"] | Twofold
    parts: tuple[str, ...]


FORMS = (
    Form("pair", ("prompt", "completion")),
    Form("preference", ("prompt", "chosen", "rejected")),
    Form("preference", ("chosen", "rejected")),
    Form("class", ("text", "label")),
    Form("translation", ("source", "target")),
)
CLASSES = "classes"  # may stand beside the parts of a class
ANSWERS = ("chosen", "rejected")


def form_of(field: Any) -> Form | None:
    """Return the form that has just these parts.

    >>> form_of({"label": "stars", "text": "review"}).kind, form_of("text")
    ('class', None)
    """
    parts = set(field) - {CLASSES} if isinstance(field, Mapping) else None
    return next((form for form in FORMS if set(form.parts) == parts), None)
