"""What a template wants of its messages, and how it opens and ends a turn.

Both are found by rendering tiny chats, once for each template, and never from a model's name.
"""

import json
import re
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from stepfeed.errors import BadRecordError
from stepfeed.tokenization.chats.messages import Chat
from stepfeed.tokenization.chats.template import Message, Template

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")  # as special tokens are written
_WORD = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)
_RESULTS = ("observation", "function", "function_response", "tool_response", "ipython")

_ID = "call00000"  # Mistral's templates want nine letters or digits
_FUNCTION = {
    "name": "Qtool",
    "description": "Qabout",
    "parameters": {
        "type": "object",
        "properties": {"Qkey": {"type": "string", "description": "Qabout"}},
        "required": ["Qkey"],
    },
}


class Opening(NamedTuple):
    lead: str  # from the text of the message before, to where the model takes over
    prompt: str  # the part of it that the generation prompt adds


class Ending(NamedTuple):
    stop: str  # what the model generates last
    rest: str  # from there to the text of the next message


def words(text: str) -> list[str]:
    return _WORD.findall(text)


def common_start(one: str, other: str) -> str:
    """Return the whole words and tags with which both texts start."""
    length = 0
    for ours, theirs in zip(_WORD.finditer(one), _WORD.finditer(other), strict=False):
        if ours[0] != theirs[0]:
            break
        length = ours.end()
    return one[:length]


def dialect_of(source: str, variables: dict[str, Any], has_tools: bool) -> "Dialect":
    try:
        return _dialect(source, json.dumps(variables), has_tools)
    except (TypeError, ValueError):
        raise BadRecordError("its 'chat_template_kwargs' are not plain JSON") from None


@lru_cache(maxsize=64)
def _dialect(source: str, variables: str, has_tools: bool) -> "Dialect":
    tools = [{"type": "function", "function": _FUNCTION}] if has_tools else None
    return Dialect(Template(source, json.loads(variables) | {"tools": tools}))


class Dialect:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._openings: dict[str, Opening] = {}
        self._endings: dict[tuple[bool, str | None], Ending] = {}

    def adapt(self, chat: Chat) -> None:
        """Put a chat into the forms that the template can render. Others stay as they are."""
        for message in chat.messages:
            message["role"] = self._role(message["role"])
            content = message["content"]
            is_split = isinstance(content, list)
            if self._needs_parts or (is_split and self._takes_parts(message["role"])):
                message["content"] = _parts(content if is_split else [content])
            elif is_split:
                message["content"] = "".join(content)
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = self._arguments(call["function"])
        if any("tool_calls" in message for message in chat.messages) and self._needs_ids:
            _number_calls(chat.messages)
        if chat.tools and not self._shows_tools[0]:
            chat.tools = [
                {"type": "function", "function": t} if isinstance(t, dict) and "name" in t else t
                for t in chat.tools
            ]
            if not self._shows_tools[1]:
                chat.dropped.add("unrendered_tools")

    def opening(self, previous: str) -> Opening:
        """Return how an answer opens after a message of this role."""
        if previous not in self._openings:
            # Some templates write the first question in a way of its own.
            chat = [self._say("user", "Qfirst"), self._say("assistant"), self._say("user")]
            if previous == "tool" or previous in _RESULTS:
                chat += [self._call(), self._say(previous)]
            mark = f"Q{chat[-1]['role']}"
            lead, closing = (self._render(chat, p).rpartition(mark) for p in (True, False))
            if not lead[1] and previous != "user":
                return self.opening("user")
            shared = common_start(lead[2], closing[2])
            self._openings[previous] = Opening(lead[2], lead[2][len(shared) :])
        return self._openings[previous]

    def ending(self, calls: bool, following: str | None) -> Ending:
        """Return how an answer or a call ends before a message of this role, or at the end."""
        if (calls, following) not in self._endings:
            self._endings[calls, following] = self._find_ending(calls, following)
        return self._endings[calls, following]

    def _find_ending(self, calls: bool, following: str | None) -> Ending:
        chat = [self._say("user"), self._call() if calls else self._say("assistant")]
        mark, usual = ("Qvalue", "tool") if calls else ("Qassistant", "user")
        closing = self._render(chat).rpartition(mark)[2]
        between = closing
        for role in (following or usual, usual, "user"):
            _, found, rest = self._render([*chat, self._say(role, "Qnext")]).rpartition(mark)
            if role != "assistant" and found and "Qnext" in rest:
                between = rest.partition("Qnext")[0]
                break
        text, own = between if following else closing, common_start(closing, between).rstrip()
        eos = self._template.variables.get("eos_token")
        if eos and eos in own:  # what follows opens the next turn
            own = own[: own.index(eos) + len(eos)]
        elif not calls:  # only the first word ends the turn, and the rest separates it
            own = own[: len(own) - len(own.lstrip())] + "".join(own.split()[:1])
            if self._always_prompts and len(tags := list(TAG.finditer(own))) > 1:
                own = own[: tags[-1].start()]  # it opens the prompt, and the next turn too
        # The last turn may end with a token of its own, and others with the next role's.
        tag = TAG.match(text, len(text) - len(text[len(own) :].lstrip()))
        if tag and (not own or (calls and self._ends_a_call(tag[0], following))):
            own = text[: tag.end()]
        stop = "".join(words(own)[-1:]) if calls else own
        return Ending(stop, text[len(own) :])

    def _ends_a_call(self, tag: str, following: str | None) -> bool:
        """Return whether a tag ends answers too, or if those have no end of their own."""
        usual = self.ending(False, following and "user").stop
        return tag == usual.strip() or not self.ending(False, None).stop

    @cached_property
    def _always_prompts(self) -> bool:
        chat = [self._say("user"), self._say("assistant")]
        closing = self._render(chat).rpartition("Qassistant")[2]
        return "assistant" in closing.lower() and self._render(chat, True).endswith(closing)

    def _role(self, role: str) -> str:
        if role == "developer" and not self._shows_developer:
            return "system"
        if role.lower() in _RESULTS:
            is_known = any(quote + role + quote in self._template.source for quote in "'\"")
            return role if is_known else "tool"
        return role

    def _arguments(self, function: Message) -> Any:
        arguments, (as_object, as_string) = function["arguments"], self._calls
        if not isinstance(arguments, str):
            if as_string and not as_object:
                return json.dumps(arguments, ensure_ascii=False, default=str)
        elif as_object and as_object != as_string:
            try:
                return json.loads(arguments or "{}")
            except (ValueError, RecursionError) as error:
                raise BadRecordError(
                    f"the arguments of its call to {function['name']!r:.60} are not JSON ({error})"
                ) from None
        return arguments

    @cached_property
    def _calls(self) -> tuple[str, str]:
        """A call with its arguments as an object, and as a string; empty where that goes wrong."""
        forms = {"Qkey": "Qvalue"}, '{"Qkey": "Qvalue"}'
        texts = (self._render([self._say("user"), self._call(form)]) for form in forms)
        garbled = re.compile(r"""\{'Qkey'|\\"Qvalue""")  # printed as Python does, or quoted twice
        one, other = (t if "Qvalue" in t and not garbled.search(t) else "" for t in texts)
        return one, other

    @cached_property
    def _needs_ids(self) -> bool:
        chat = [self._say("user"), self._call(), self._say("tool")]
        if not self._render(chat):
            return False
        del chat[1]["tool_calls"][0]["id"], chat[2]["tool_call_id"]
        return "Qtool" not in self._render(chat).rpartition("Qvalue")[2]

    @cached_property
    def _shows_developer(self) -> bool:
        return "Qdeveloper" in self._render([self._say("developer"), self._say("user")])

    @cached_property
    def _shows_tools(self) -> tuple[bool, bool]:
        """Whether tools are rendered without OpenAI's wrapper, and with it."""
        bare = Template(self._template.source, {**self._template.variables, "tools": [_FUNCTION]})
        chat = [self._say("user")]
        return "Qabout" in Dialect(bare)._render(chat), "Qabout" in self._render(chat)

    @cached_property
    def _contents(self) -> tuple[str, str]:
        """A chat with its contents as strings, and as lists of parts."""
        chat = [{"role": role, "content": f"Q{role}"} for role in ("user", "assistant")]
        in_parts = [message | {"content": _parts([message["content"]])} for message in chat]
        return self._render(chat), self._render(in_parts)

    @cached_property
    def _needs_parts(self) -> bool:
        return "Qassistant" not in self._contents[0] and "Qassistant" in self._contents[1]

    def _takes_parts(self, role: str) -> bool:
        return role in ("user", "assistant") and self._contents[0] == self._contents[1]

    def _say(self, role: str, text: str | None = None) -> Message:
        text = f"Q{role}" if text is None else text
        result = {"tool_call_id": _ID, "name": "Qname"} if role in ("tool", *_RESULTS) else {}
        return {"role": role, "content": _parts([text]) if self._needs_parts else text, **result}

    def _call(self, arguments: Any = None) -> Message:
        function = {"name": "Qname", "arguments": arguments or {"Qkey": "Qvalue"}}
        if arguments is None:
            function["arguments"] = self._arguments(function)
        call = {"id": _ID, "type": "function", "function": function}
        return self._say("assistant", "") | {"tool_calls": [call]}

    def _render(self, chat: list[Message], prompt: bool = False) -> str:
        """Return nothing if the template cannot render the chat, even after a system prompt."""
        for messages in (chat, [{"role": "system", "content": "Qsystem"}, *chat]):
            with suppress(BadRecordError):
                if "Quser" in (text := self._template.render(messages, prompt)):
                    return text
        return ""


def _parts(texts: list[str]) -> list[Message]:
    return [{"type": "text", "text": text} for text in texts]


def _number_calls(messages: list[Message]) -> None:
    """Give an id to each call that has none, and the same to its result."""
    waiting: list[str] = []
    count = 0
    for message in messages:
        if calls := message.get("tool_calls"):
            waiting = [c.setdefault("id", f"call{count + n:05}") for n, c in enumerate(calls)]
            count += len(calls)
        elif message["role"] == "tool" and waiting:
            message.setdefault("tool_call_id", waiting.pop(0))
