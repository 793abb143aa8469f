"""Format strings in `field`, such as "{instruction}\\n\\n{input}". Nothing in them is evaluated."""

import re
from numbers import Real
from typing import Any

from stepfeed._settings import PLACEHOLDER
from stepfeed.collate.fields import is_absent, shown
from stepfeed.errors import BadRecordError
from stepfeed.readers.fields import MISSING, find_field


def filled_in(pattern: str, record: Any) -> str:
    """A field that is missing or null is empty, as a table cannot tell those apart.

    >>> filled_in("{q} = {meta.a}{note} {{sic}}", {"q": "2+2", "meta": {"a": 4}})
    '2+2 = 4 {sic}'
    """
    filled = []

    def text(match: re.Match[str]) -> str:
        if (name := match[1]) is None:
            return match[0][0]
        value = find_field(record, name)
        value = "" if value is MISSING or is_absent(value) else value
        if not isinstance(value, str | Real):
            raise BadRecordError(f"the field {name!r} is {shown(value)}, not text or a number")
        filled.append(str(value))
        return filled[-1]

    result = PLACEHOLDER.sub(text, pattern)
    if not any(filled):
        raise BadRecordError(f"every field in {pattern!r:.60} is empty or missing")
    return result
