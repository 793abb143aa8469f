"""The first release's rule for chats. It only tells whether a chat's samples have changed."""

import os
import re
from collections.abc import Iterable
from typing import Any

from pydantic_core import from_json

from stepfeed.errors import BadRecordError
from stepfeed.tokenization.chats.template import Message, Template
from stepfeed.tokenization.chats.tracing import Span
from stepfeed.tokenization.tokenizer import Tokenizer

_MARK = "\ufdd0"
_ROLES = {"human": "user", "gpt": "assistant"}


def as_released(
    tokenizer: Tokenizer, chats: list[Any], tools: Any, turns: Iterable[int]
) -> tuple[str, list[Span]] | None:
    """Return the text of a chat, or of a prompt and a completion; None if it was a bad record.

    Also return the template's marks, or else the answers among `turns`: each takes three renders.
    """
    if tokenizer.chat_template is None or not all(isinstance(chat, list) for chat in chats):
        return None
    try:
        tools = from_json(tools) if isinstance(tools, str) else tools
        variables = {**tokenizer.special_tokens, "tools": tools or None}
        template = Template(tokenizer.chat_template, variables)
        messages = [_message(message) for chat in chats for message in chat]
        first = len(messages) - len(chats[-1])
        marked = template.render(messages, mark=_MARK)
        if (text := marked.replace(_MARK, "")) != marked:
            edges = [mark.start() - n for n, mark in enumerate(re.finditer(_MARK, marked))]
            skipped = len(template.render(messages[:first])) if first else 0
            spans = zip(edges[::2], edges[1::2], strict=False)
            return text, [span for span in spans if span[1] > skipped]
        answers = [n for n in range(first, len(messages)) if messages[n]["role"] == "assistant"]
        spans_now = [_span(template, messages, turn, text) for turn in turns if turn in answers]
    except (BadRecordError, ValueError):
        return None
    return (text, spans_now) if answers else None


def _message(given: Any) -> Message:
    items = given.items() if isinstance(given, dict) else ()
    fields = {key: value for key, value in items if value is not None}
    if isinstance(speaker := fields.get("from"), str) and "value" in fields:
        fields = {"role": _ROLES.get(speaker, speaker), "content": fields["value"]}
    if "tool_calls" in fields:
        fields.setdefault("content", "")
    if not isinstance(fields.get("role"), str) or "content" not in fields:
        raise BadRecordError("not a message")
    return fields


def _span(template: Template, messages: list[Message], turn: int, text: str) -> Span:
    blank = [*messages[:turn], {"role": "assistant", "content": _MARK}]
    closing = template.render(blank).partition(_MARK)[2]
    before, found, after = template.render([*blank, *messages[turn + 1 :]]).partition(_MARK)
    end_of_turn = re.match(r"(\s*\S+)?", _common_start(closing, after))
    if found and end_of_turn and text.endswith(after):
        stop = len(text) - len(after) + end_of_turn.end()
    elif text.startswith(upto := template.render(messages[: turn + 1]).rstrip()):
        stop = len(upto)
    else:
        raise BadRecordError("the turn's end is hidden")
    cue = template.render(messages[:turn], prompt=True) if turn else before
    if not text.startswith(cue):
        cue = _common_start(before, text)
    return min(len(cue), stop), stop


def _common_start(one: str, other: str) -> str:
    return os.path.commonprefix([one, other])  # noqa: RUF071 (by characters is what is meant)
