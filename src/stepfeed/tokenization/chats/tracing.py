"""Finds where each message's text lies in a rendered chat, and which the template left out.

The chat is rendered once more, with a numbered mark at both ends of every text. That takes one
pass however many answers it has, and no text can be mistaken for another or for the template's.
"""

import re
from bisect import bisect_right
from collections.abc import Callable
from difflib import SequenceMatcher
from itertools import accumulate
from typing import Literal, NamedTuple

from stepfeed.errors import BadRecordError
from stepfeed.tokenization.chats.dialect import words
from stepfeed.tokenization.chats.messages import REASONING
from stepfeed.tokenization.chats.template import Message, Template

Kind = Literal["content", "empty", "reasoning", "call"]
Span = tuple[int, int]

# Noncharacters, which Unicode keeps for a program's own use. `tojson` may escape them.
_MARK = "\ufdd0"
_MARKS = re.compile(r"\ufdd0(\d*)\ufdd0|\\ufdd0(\d+)\\ufdd0")
# Templates look for these in a text, so the marks go between them.
_TAGS = re.compile(r"(</?think>|</?tool_response>)")


class Text(NamedTuple):
    start: int
    stop: int
    message: int
    kind: Kind


class Trace(NamedTuple):
    text: str
    found: list[Text]  # in the order of the rendered text
    lost: list[tuple[int, Kind]]  # by message
    generated: list[Span]  # what the template marks with {% generation %}


def trace(template: Template, messages: list[Message]) -> Trace:
    text = template.render(messages)
    if _MARK in text:
        raise BadRecordError("a message holds U+FDD0, which is not a character")
    texts: list[tuple[int, Kind]] = []
    marked = [_marked(message, number, texts) for number, message in enumerate(messages)]
    parts = _MARKS.split(template.render(marked, mark=_MARK * 2))
    places = list(accumulate(map(len, parts[:-1:3])))
    if (unmarked := "".join(parts[::3])) != text:  # the template looks into a text
        places = list(map(_aligner(unmarked, text), places))
    edges: list[int] = []
    first: dict[int, int] = {}
    for place, number, escaped in zip(places, parts[1::3], parts[2::3], strict=True):
        if number or escaped:
            first.setdefault(int(number or escaped), place)  # a tool's name may come again
        else:
            edges.append(place)
    found: list[Text] = []
    lost: list[tuple[int, Kind]] = []
    for number, (message, kind) in enumerate(texts):
        start, stop = first.get(2 * number), first.get(2 * number + 1)
        if start is not None and stop is not None:
            found.append(Text(min(start, stop), max(start, stop), message, kind))
        elif (end := stop if start is None else start) is not None:
            found.append(Text(end, end, message, kind))  # templates cut a text to drop reasoning
            lost.append((message, "reasoning" if kind == "content" else kind))
        else:
            lost.append((message, kind))
    return Trace(text, sorted(found), lost, list(zip(edges[::2], edges[1::2], strict=False)))


def _marked(message: Message, number: int, texts: list[tuple[int, Kind]]) -> Message:
    """Return a message with marks 2k and 2k + 1 around text k, and add its texts to `texts`."""

    def around(text: str, kind: Kind) -> str:
        """The marks go inside any white space, which a template may trim."""
        if not (core := text.strip()) and kind != "empty":
            return text
        start, mark = len(text) - len(text.lstrip()), 2 * len(texts)
        texts.append((number, kind))
        inner = f"{_MARK}{mark}{_MARK}{core}{_MARK}{mark + 1}{_MARK}"
        return text[:start] + inner + text[start + len(core) :]

    def content(text: str) -> str:
        if not text.strip() and "tool_calls" not in message:
            return around(text, "empty")
        if len(pieces := _TAGS.split(text)) == 1:
            return around(text, "content")
        thinks = message["role"] == "assistant" and "</think>" in pieces
        answer = len(pieces) - pieces[::-1].index("</think>") if thinks else 0  # its first piece
        for at in range(0, len(pieces), 2):
            pieces[at] = around(pieces[at], "content" if at >= answer else "reasoning")
        return "".join(pieces)

    marked, given = dict(message), message["content"]
    if isinstance(given, str):
        marked["content"] = content(given)
    else:
        marked["content"] = [part | {"text": content(part["text"])} for part in given]
    if reasoning := message.get(REASONING[0]):
        marked |= dict.fromkeys(REASONING, around(reasoning, "reasoning"))
    if calls := message.get("tool_calls"):
        marked["tool_calls"] = [
            c | {"function": c["function"] | {"name": around(c["function"]["name"], "call")}}
            for c in calls
        ]
    return marked


def _aligner(one: str, other: str) -> Callable[[int], int]:
    """Return a function from a place in one text to that in another, which is much the same."""
    ours, theirs = words(one), words(other)
    our_starts, their_starts = ([0, *accumulate(map(len, each))] for each in (ours, theirs))
    changes = SequenceMatcher(None, ours, theirs).get_opcodes()
    starts = [our_starts[change[1]] for change in changes]

    def moved(place: int) -> int:
        _, first, _, their_first, their_stop = changes[bisect_right(starts, place) - 1]
        return min(their_starts[their_first] + place - our_starts[first], their_starts[their_stop])

    return moved
