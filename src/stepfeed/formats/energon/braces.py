"""A shell's brace expansion, in which Energon writes the names of shards and samples."""

import re
from collections.abc import Iterable, Sequence

from stepfeed._limits import MAX_BRACE_CHARACTERS, MAX_BRACE_NAMES

_BRACES = re.compile(
    r"\{(?:(?P<first>\d{1,18})\.\.(?P<last>\d{1,18})(?:\.\.(?P<step>[1-9]\d{0,17}))?"
    r"|(?P<low>[a-zA-Z])\.\.(?P<high>[a-zA-Z])|(?P<list>[^{},]*,[^{}]*))\}"
)


def expand(patterns: Iterable[str]) -> list[str]:
    """
    >>> expand(["{a,b}-{09..10}.tar", "{c,d{1..2}}"])
    ['a-09.tar', 'a-10.tar', 'b-09.tar', 'b-10.tar', 'c', 'd1', 'd2']
    """
    names: list[str] = []
    count = characters = 0
    for pattern in patterns:
        own: dict[str, None] = {}  # inner braces go first, which repeats their neighbours
        stack = [pattern]
        while stack:
            if not (found := _BRACES.search(name := stack.pop())):
                own[name] = None
                continue
            choices, form = _choices(found)
            count, characters = count + len(choices), characters + len(choices) * len(name)
            if count > MAX_BRACE_NAMES or characters > MAX_BRACE_CHARACTERS:
                raise ValueError(
                    f"{pattern!r:.80} expands to over the limit of {MAX_BRACE_NAMES:,} names or "
                    f"{MAX_BRACE_CHARACTERS:,} characters: correct its braces"
                )
            before, after = name[: found.start()], name[found.end() :]
            stack += [f"{before}{choice:{form}}{after}" for choice in reversed(choices)]
        names += own
    return names


def _choices(found: re.Match[str]) -> tuple[Sequence[object], str]:
    """Return what some braces stand for, and the format of each."""
    if found["list"]:
        return found["list"].split(","), ""
    if found["low"]:
        return _inclusive(ord(found["low"]), ord(found["high"]), 1), "c"
    ends = found["first"], found["last"]
    is_padded = any(len(end) > 1 and end[0] == "0" for end in ends)
    numbers = _inclusive(int(ends[0]), int(ends[1]), int(found["step"] or 1))
    return numbers, f"0{max(map(len, ends))}" if is_padded else ""


def _inclusive(first: int, last: int, step: int) -> range:
    return range(first, last + 1, step) if first <= last else range(first, last - 1, -step)
