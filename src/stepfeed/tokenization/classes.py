"""A record's label -> the number of its class, its score, or its name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any, Self

import numpy as np

from stepfeed.collate.fields import is_absent, shown
from stepfeed.errors import BadRecordError

Label = int | float | str

_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.I | re.A)
_TRUTHS = {"false": 0, "true": 1}
_LARGEST = 2**53  # past it, a float cannot tell whole numbers apart


def read_label(value: Any) -> Label | None:
    """Read a label in the same way from any container, or return None if it is none.

    A CSV writes numbers as text, and pandas makes floats of a column of integers with a gap.

    >>> [read_label(value) for value in ("1", 1.0, True, "0.5", " good ", "", [1])]
    [1, 1, 1, 0.5, 'good', None, None]
    """
    if isinstance(value, bytes):  # some Parquet writers do not mark strings as such
        value = value.decode(errors="surrogateescape")
    if isinstance(value, str):
        if not _NUMBER.fullmatch(text := value.strip()):
            return _TRUTHS.get(text.lower(), text) if text and text.isprintable() else None
        value = float(text)
    if isinstance(value, Decimal | np.bool_ | np.number):
        value = float(value.real)
    if not (isinstance(value, int | float) and abs(value) < _LARGEST):
        return None
    return int(value) if value == int(value) else value


def class_name(value: Any) -> str | None:
    """Return the one spelling by which a label is looked up among the classes."""
    return None if (label := read_label(value)) is None else str(label)


@dataclass(frozen=True)
class Labels:
    """What a file's labels are."""

    classes: tuple[str, ...] = ()  # as the recipe lists them
    are_names: bool = False
    are_numbers: bool = False  # neither, if the first are all missing
    are_scores: bool = False

    @classmethod
    def of(cls, first: Sequence[Any], classes: Sequence[str]) -> Self:
        """Take a vote of the first labels, so that a bad one among them does not decide."""
        types = [type(read_label(value)) for value in first]
        names, numbers = types.count(str), types.count(int) + types.count(float)
        return cls(tuple(classes), names > numbers, numbers >= max(names, 1), float in types)

    def read(self, value: Any, name: str) -> Label:
        """Names that the recipe does not list stay names, to be numbered once all are known."""
        if (label := read_label(value)) is None:
            found = "null" if is_absent(value) or str(value) == "" else shown(value)
            raise BadRecordError(f"the label {name!r} is {found}, not a number or a name")
        if self.classes:
            if (number := self._numbers.get(str(label))) is None:
                known = f"{list(self.classes)!r:.200}"
                raise BadRecordError(f"the label {name!r} is {label!r:.60}, not one of {known}")
            return number
        if self.are_names or (isinstance(label, str) and not self.are_numbers):
            return str(label)
        if isinstance(label, str):
            problem = f"{label!r:.60}, and the first labels are numbers"
        elif label < 0 and not self.are_scores:
            problem = f"{label}, and no class is negative"
        else:
            return label
        raise BadRecordError(
            f"the label {name!r} is {problem} (if it is a class, list them all as `classes` in "
            "`field`)"
        )

    @cached_property
    def _numbers(self) -> dict[str, int]:
        """Classes with names may also be given by number, as a Hugging Face dataset keeps them."""
        numbers = {name: number for number, name in enumerate(self.classes)}
        have_names = all(isinstance(read_label(name), str) for name in self.classes)
        return numbers | {str(number): number for number in numbers.values() if have_names}
