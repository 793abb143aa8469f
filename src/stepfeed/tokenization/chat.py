"""Conversations -> tokens through the tokenizer's own template, with the answers marked."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from itertools import pairwise
from typing import Any, NoReturn

import numpy as np
from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from numpy.typing import NDArray
from pydantic_core import from_json

from stepfeed.errors import BadRecordError, SettingError
from stepfeed.tokenization.sandbox import Sandbox, TemplateLimitError
from stepfeed.tokenization.tokenizer import Tokenizer

Message = dict[str, Any]

_MARK = "\ufdd0"  # a noncharacter, which Unicode keeps for a program's own use
_TODAY = datetime(2024, 7, 26)  # templates that ask get one date, so that tokens never change
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def encode_chat(
    tokenizer: Tokenizer, messages: Any, tools: Any = None, first_answer: int = 0
) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Return a chat's ids, and which belong to the answers from message `first_answer` on."""
    if tokenizer.chat_template is None:
        raise SettingError(
            "the data holds chat messages, but the tokenizer has no chat template: use the "
            "tokenizer of an instruction-tuned model, or put a chat_template.jinja beside it"
        )
    template = _compile(tokenizer.chat_template)
    if isinstance(tools, str):  # tables keep them as JSON, since their schemas differ
        try:
            tools = from_json(tools or "null")
        except ValueError as error:
            raise BadRecordError(f"the field 'tools' is not valid JSON ({error})") from None

    def render(messages: Sequence[Message], prompt: bool = False) -> str:
        try:
            return template(
                messages=messages,
                tools=tools or None,
                documents=None,
                add_generation_prompt=prompt,
                **tokenizer.special_tokens,
            )
        except TemplateLimitError:
            raise  # not a bad record, or each one would be tried and skipped
        except Exception as error:  # a template is a program, and may fail in any way
            raise BadRecordError(f"the chat template refuses it ({error!r:.200})") from error

    messages = _checked(messages)
    marked = render(messages)
    text = marked.replace(_MARK, "")
    if _MARK in marked:
        edges = np.cumsum([len(piece) for piece in marked.split(_MARK)[:-1]]).tolist()
        skipped = len(render(messages[:first_answer]).replace(_MARK, "")) if first_answer else 0
        spans = [span for span in zip(edges[::2], edges[1::2], strict=False) if span[1] > skipped]
    else:
        spans = [
            _answer_span(render, messages, turn, text)
            for turn in range(first_answer, len(messages))
            if messages[turn]["role"] == "assistant"
        ]
    if not spans:
        raise BadRecordError("the chat has no message with the role 'assistant' to learn from")
    return _mark_tokens(tokenizer, text, [edge for span in spans for edge in span])


def _checked(messages: Any) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise BadRecordError(f"a chat must be a list of messages, not {messages!r:.60}")
    checked = []
    for message in messages:
        if not isinstance(message, Mapping):
            raise BadRecordError(f"a message must have a role and content, not be {message!r:.60}")
        # Arrow gives each message the keys of all the others, as nulls.
        fields = {key: value for key, value in message.items() if value is not None}
        if isinstance(speaker := fields.get("from"), str) and "value" in fields:
            fields = {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": fields["value"]}
        if "tool_calls" in fields:
            fields.setdefault("content", "")
        if not isinstance(fields.get("role"), str) or "content" not in fields:
            raise BadRecordError(f"a message must have a role and content, not be {message!r:.60}")
        if _MARK in str(fields["content"]):
            raise BadRecordError("a message holds U+FDD0, which is not a character")
        checked.append(fields)
    return checked


def _answer_span(
    render: Callable[..., str], messages: list[Message], turn: int, text: str
) -> tuple[int, int]:
    """Return where the model's own words lie in `text`: from its cue to the end of its turn."""
    blank = [*messages[:turn], {"role": "assistant", "content": _MARK}]
    closing = render(blank).partition(_MARK)[2]
    before, found, after = render([*blank, *messages[turn + 1 :]]).partition(_MARK)
    # Only the first word after an answer ends the turn; the rest separates it from the next.
    end_of_turn = re.match(r"(\s*\S+)?", _common_start(closing, after))
    if not (found and end_of_turn and text.endswith(after)):
        # What follows depends on this answer, as with a tool call. Then go by what precedes it.
        upto = render(messages[: turn + 1]).rstrip()
        if not text.startswith(upto):
            raise BadRecordError(
                f"the chat template hides where message {turn} ends: mark the answers in it "
                "with {% generation %} and {% endgeneration %}"
            )
        stop = len(upto)
    else:
        stop = len(text) - len(after) + end_of_turn.end()
    cue = render(messages[:turn], prompt=True) if turn else before
    if not text.startswith(cue):
        cue = _common_start(before, text)
    return min(len(cue), stop), stop


def _common_start(one: str, other: str) -> str:
    return os.path.commonprefix([one, other])  # noqa: RUF071 (by characters is what is meant)


def _mark_tokens(
    tokenizer: Tokenizer, text: str, edges: list[int]
) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Tokenize `text` whole, and mark the tokens that touch the spans between pairs of edges."""
    ids, *pieces = tokenizer.encode([text, *(text[a:b] for a, b in pairwise([0, *edges, None]))])
    if np.array_equal(np.concatenate(pieces), ids):
        token_edges = np.cumsum([len(piece) for piece in pieces[:-1]]).tolist()
    else:  # a token lies across an edge, or the tokenizer treats the start of a text specially
        token_edges = []
        for number, prefix in enumerate(tokenizer.encode([text[:edge] for edge in edges])):
            common = min(len(prefix), len(ids))
            differences = np.flatnonzero(prefix[:common] != ids[:common])
            token_edges.append(differences[0] + number % 2 if len(differences) else common)
    is_answer = np.zeros(len(ids), bool)
    for start, stop in zip(token_edges[::2], token_edges[1::2], strict=True):
        is_answer[start:stop] = True
    return ids, is_answer


class _Generation(Extension):
    """`{% generation %}`, with which a template marks the answers itself."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return [nodes.Output([nodes.Const(_MARK)]), *body, nodes.Output([nodes.Const(_MARK)])]


@lru_cache(maxsize=8)
def _compile(source: str) -> Callable[..., str]:
    """Templates come from the hub, so they run in the sandbox."""

    def refuse(reason: str) -> NoReturn:
        raise TemplateError(reason)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    environment.filters["tojson"] = to_json
    environment.globals.update(raise_exception=refuse, strftime_now=lambda f: _TODAY.strftime(f))
    try:
        return environment.limited(source)
    except (TemplateError, RecursionError, SyntaxError) as error:  # the last two, if nested deeply
        raise SettingError(f"the tokenizer's chat template is not valid Jinja: {error}") from error
