"""Lists and dicts as Python and NumPy print them, which is how `to_csv` saves a chat.

Nothing is evaluated: the text is rewritten as JSON, in one pass, and parsed under JSON's limits.
"""

import json
import re
from typing import Any

from pydantic_core import from_json

_ESCAPE = r"\\[\\'\"nrtxuU]"
_TOKEN = re.compile(
    rf"""\s*+(?:
        (?P<text>'(?:[^'\\]++|{_ESCAPE})*+'|"(?:[^"\\]++|{_ESCAPE})*+")
      | (?P<number>-?\d++(?:\.\d*+)?(?:e[-+]?\d++)?)
      | (?:np\.)?(?P<word>True|False|None|nan)_?
      | (?P<wrapper>(?:array|list|np\.[a-z]++\d*+_?)\()
      | (?P<note>,\s*+(?:dtype=[\w'<>|]++|shape=\([\d,\ ]*+\)))
      | (?P<sign>[][(){{}}:,])
    )""",
    re.VERBOSE | re.ASCII,
)
_WORDS = {"True": "true", "False": "false", "None": "null", "nan": "null"}
_OPENED = {"[": "[", "{": "{", "(": "["}


def parse_literal(text: str) -> Any:
    """Raise ValueError for anything but texts, numbers, constants, lists, arrays and dicts.

    >>> parse_literal("[{'a': array([1., 2.5], dtype=float32)}\\n {'a': None}]")
    [{'a': [1.0, 2.5]}, {'a': None}]
    """
    pieces: list[str] = []
    round_ends: list[str] = []  # what each open "(" ends with in JSON
    at, end, is_after_value = 0, len(text.rstrip()), False
    while at < end:
        if not (token := _TOKEN.match(text, at)):
            if (rest := text[at : at + 30].lstrip()).startswith("..."):
                raise ValueError("NumPy shortened it with '...'")
            raise ValueError(f"{rest!r} is no plain value")
        at, kind = token.end(), str(token.lastgroup)
        found = token[kind]
        if kind == "note" or found == ",":  # NumPy leaves commas out, so all are put in anew
            continue
        if found in ("]", "}", ")", ":"):
            pieces.append(round_ends.pop() if found == ")" and round_ends else found)
            is_after_value = found != ":"
            continue
        pieces.append("," * is_after_value + _in_json(kind, found))
        is_after_value = kind not in ("wrapper", "sign")
        if found.endswith("("):
            round_ends.append("]" * (kind == "sign"))
    if round_ends:
        raise ValueError("it is cut short")
    return from_json("".join(pieces))


def _in_json(kind: str, found: str) -> str:
    if kind == "text":
        escaped = found[1:-1].encode("latin-1", "backslashreplace")
        return json.dumps(escaped.decode("unicode_escape"))
    if kind == "number":
        return re.sub(r"\.(?!\d)", ".0", found)
    return _WORDS[found] if kind == "word" else _OPENED.get(found, "")
