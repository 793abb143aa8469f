"""Renders a chat template, as transformers' `apply_chat_template` does."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from stepfeed.errors import BadRecordError, SettingError
from stepfeed.tokenization.sandbox import Sandbox, TemplateLimitError

Message = dict[str, Any]

_TODAY = datetime(2024, 7, 26)  # templates that ask get one date, so that tokens never change


@dataclass(frozen=True)
class Template:
    """A template, with all its variables but the messages."""

    source: str
    variables: Mapping[str, Any]

    def render(self, messages: Sequence[Message], prompt: bool = False, mark: str = "") -> str:
        """`prompt` adds the generation prompt. `mark` goes around each `{% generation %}`."""
        render = _compile(self.source)
        own = {"messages": messages, "add_generation_prompt": prompt, "_generation_mark": mark}
        try:
            return render(**{"tools": None, "documents": None, **self.variables, **own})
        except TemplateLimitError:
            raise  # not a bad record, or each one would be tried and skipped
        except Exception as error:  # a template is a program, and may fail in any way
            raise BadRecordError(f"the chat template refuses it ({error!r:.200})") from error


class _Generation(Extension):
    """`{% generation %}`, with which a template marks the answers itself."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        start, end = (nodes.Output([nodes.Name("_generation_mark", "load")]) for _ in range(2))
        return [start, *body, end]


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
        raise SettingError(f"the chat template is not valid Jinja: {error}") from error
