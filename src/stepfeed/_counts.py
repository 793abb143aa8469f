"""Counts as people write them: 64K, 4M, 2B, 1.5T."""

import re
from fractions import Fraction
from typing import Any

PATTERN = r"^([0-9]{1,20}(?:\.[0-9]{1,20})?) ?([kKMBT])$"
ADVICE = "a count may end in K, M, B or T, which are powers of ten"
_POWERS = {"K": 3, "M": 6, "B": 9, "T": 12}


def expand(value: Any) -> Any:
    """Return the number that a written count stands for, and anything else as it is.

    >>> expand("4M"), expand("1.5T"), expand("0.0005K"), expand("many"), expand(7)
    (4000000, 1500000000000, 0.5, 'many', 7)
    """
    if not isinstance(value, str) or not (match := re.match(PATTERN, value)):
        return value
    number = Fraction(match[1]) * 10 ** _POWERS[match[2].upper()]
    return int(number) if number.denominator == 1 else float(number)


def advice_for(value: object) -> str:
    """Return what to add to the error for a text that may have been meant as a count."""
    return f": {ADVICE}" if isinstance(value, str) and value[:1].isdigit() else ""
