"""Jinja's sandbox, with limits on a template's work: templates are programs from the hub.

Loops and calls count as operations. Every value that a template builds counts by its length,
and one that could be far larger than its inputs is estimated before it is built.
"""

import re
import threading
from collections.abc import Callable, Iterable, Iterator, MappingView, Sized
from functools import wraps
from types import BuiltinMethodType, GeneratorType
from typing import Any

from jinja2 import Template, nodes
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from stepfeed import _limits as limits
from stepfeed.errors import SettingError

_OF_A_DICT = frozenset(dir(dict))
# The methods that templates call most. They change nothing, and give no more than they are given.
_READERS = {
    *((str, name) for name in ("startswith", "endswith", "strip", "lstrip", "rstrip", "split")),
    *((dict, name) for name in ("get", "items", "keys", "values")),
}
_TEXTS = (str, bytes)
_CONTAINERS = (dict, list, tuple, range, MappingView)
_CALL = 5  # a call takes as long as this many turns of a loop
_ITEM = 8  # an item of a list takes the room of this many characters
_BIT = 256  # and a bit of a number, since arithmetic on long ones is slow
# Filters that neither print nor compare the items of a value, so its depth does not matter.
_QUICK = {"length", "count", "first", "last", "default", "d", "list", "items", "reverse"}
_LAZY = {"map", "select", "reject", "selectattr", "rejectattr"}
# Filters and methods that add as much as an argument says: once, or for each part of a value.
_PAD = {"center", "ljust", "rjust", "zfill", "batch", "slice", "to_bytes"}
_PAD_EACH = {"indent", "expandtabs", "wordwrap", "tojson", "translate", "urlize"}


class TemplateLimitError(SettingError):
    """Its one argument names the limit."""

    def __str__(self) -> str:
        return (
            f"the chat template goes over the limit of {self.args[0]}: mend the template, "
            "or use another tokenizer's"
        )


class _Spent(threading.local):
    operations = 0
    text = 0


_spent = _Spent()


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def limited(self, source: str) -> Callable[..., str]:
        """Compile a template, and return a function that renders it within the limits."""
        if len(source) > limits.MAX_TEMPLATE_SOURCE:
            raise TemplateLimitError(f"{limits.MAX_TEMPLATE_SOURCE:,} characters in its source")
        self.optimized = False  # folding constants takes longer than it saves
        self.globals.pop("lipsum", None)  # random text, of any length
        self.filters = {name: _limited(name, each) for name, each in self.filters.items()}
        self.filters |= {"_turns": _turns, "_built": _built, "_printed": _printed}
        tree = _Counting().visit(self.parse(source)).set_environment(self)
        template: Template = self.from_string(tree)
        template.globals = dict(template.globals)  # each render copies it, and a ChainMap is slow

        def render(**variables: Any) -> str:
            _spent.operations = _spent.text = 0
            return template.render(variables)

        return render

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Find what Jinja would, without its slow checks where they cannot fail."""
        if (kind := type(obj)) is dict and attribute not in _OF_A_DICT:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        is_open = kind is LoopContext or kind is Namespace or (kind, attribute) in _READERS
        if is_open and attribute[0] != "_" and (value := getattr(obj, attribute, self)) is not self:
            return value
        return super().getattr(obj, attribute)

    def concat(self, parts: Iterable[str]) -> str:
        parts = list(parts)
        _build(sum(map(len, parts)))
        return "".join(parts)

    def call(self, context: Context, function: Any, /, *args: Any, **options: Any) -> Any:
        _operate(_CALL)
        is_method = type(function) is BuiltinMethodType
        if is_method and (type(function.__self__), function.__name__) in _READERS:
            options.pop("_loop_vars", None)  # Jinja's own
            options.pop("_block_vars", None)
            return _built(function(*args, **options))
        if isinstance(function, LoopContext):  # the next level of a recursive loop
            args = tuple(map(_turns, args))
        elif isinstance(owner := _owner(function), str | bytes | int):
            args = tuple(list(each) if type(each) is GeneratorType else each for each in args)
            _check(_growth(function.__name__, owner, [*args, *options.values()]))
        return _built(super().call(context, function, *args, **options))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+":  # most of a real template's work
            total = left + right
            _build(len(total) if type(total) is str else _length(total))
            return total
        if isinstance(left, int) and isinstance(right, int):
            more = abs(right) * (abs(left) > 1) if operator == "**" else 1
            _check((left.bit_length() * more + right.bit_length()) * _BIT)
        elif operator == "%":
            _check(_growth("format", left, right if isinstance(right, tuple) else [right]))
        elif isinstance(left, int) or isinstance(right, int):
            _check(_length(left) * right if isinstance(right, int) else _length(right) * left)
        return _built(super().call_binop(context, operator, left, right))


class _Counting(NodeTransformer):
    """Passes through our filters what the sandbox has no hook for."""

    def generic_visit(self, node: Any, *args: Any, **kwargs: Any) -> nodes.Node:
        super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("_turns", node.iter)
        elif isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [_through("_printed", each) for each in node.nodes]
        elif isinstance(node, nodes.Operand) and node.op in ("in", "notin"):
            node.expr = _through("_built", node.expr)  # a search costs as much as a copy
        is_slice = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        return _through("_built", node) if is_slice or isinstance(node, nodes.Concat) else node


def _through(name: str, node: Any) -> nodes.Expr:
    if isinstance(node, nodes.TemplateData | nodes.Const) and name != "_turns":
        return node
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _limited(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))  # its value comes after Jinja's own argument

    @wraps(function)
    def limited(*args: Any, **options: Any) -> Any:
        value = args[first]
        if name in _LAZY:
            _operate(_count(value))
        elif name not in _QUICK:
            if type(value) is GeneratorType:
                args = (*args[:first], value := list(value), *args[first + 1 :])
            _printed(value)
            if arguments := [*args[first + 1 :], *options.values()]:
                _check(_growth(name, value, arguments))
        result = function(*args, **options)
        return _turns(result) if type(result) is GeneratorType else _built(result)

    return limited


def _owner(method: Any) -> Any:
    """Return the value whose method this is. The sandbox wraps `str.format`."""
    return getattr(getattr(method, "__wrapped__", method), "__self__", None)


def _growth(name: str, value: Any, arguments: Any) -> int:
    """Return at most how much a filter or method adds to `value`, if that can be a multiple."""
    if name in ("format", "format_map"):
        text = str(value)
        specs = " ".join(re.findall(r"%(?:\([^)]*\))?[-+ #\d.*]*|{[^}]*", text))
        widths = [int(digits[:20]) for digits in re.findall(r"\d+", specs)]
        if "*" in specs or re.search(r"{\S*{", specs):  # widths are among the arguments
            widths += [abs(each) for each in arguments if isinstance(each, int)]
        fields = text.count("%") + text.count("{")
        return fields * max([0, *widths, *map(_deep_length, arguments)])
    if name == "replace" and len(arguments) > 1:
        return str(value).count(str(arguments[0])) * _deep_length(arguments[1])
    if name == "join" and arguments:  # items times separator, whichever comes first
        return _count(value) * _count(arguments[0]) + _deep_length(arguments[0])
    if name in _PAD or name in _PAD_EACH or name == "round":
        widths = [abs(each) if isinstance(each, int) else _deep_length(each) for each in arguments]
        times = _BIT if name == "round" else 1 if name in _PAD else _deep_length(value)
        return times * max(widths, default=0)
    return 0


def _count(value: Any) -> int:
    return len(value) if isinstance(value, Sized) else 0


def _length(value: Any) -> int:
    if isinstance(value, _TEXTS):
        return len(value)
    return len(value) * _ITEM if isinstance(value, (list, tuple, dict)) else 0


def _deep_length(value: Any) -> int:
    """Return about how long a value is when printed. A list may hold another many times over."""
    total, waiting = 0, [value]
    while waiting:
        if isinstance(item := waiting.pop(), _TEXTS):
            total += len(item)
        elif isinstance(item, _CONTAINERS):
            _operate(len(item))
            total += len(item)
            waiting += [*item, *item.values()] if isinstance(item, dict) else item  # type: ignore[arg-type]
    return total


def _turns(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _operate(1)
        yield item


def _built(value: Any) -> Any:
    _build(len(value) if type(value) is str else _length(value))
    return value


def _printed(value: Any) -> Any:
    _build(len(value) if type(value) is str else _deep_length(value))
    return value


def _operate(count: int) -> None:
    _spent.operations += count
    if _spent.operations > limits.MAX_TEMPLATE_OPERATIONS:
        raise TemplateLimitError(f"{limits.MAX_TEMPLATE_OPERATIONS:,} loop turns and calls a chat")


def _build(length: int) -> None:
    _spent.text = total = _spent.text + length
    if length > limits.MAX_TEMPLATE_VALUE or total > limits.MAX_TEMPLATE_TEXT:
        _check(length)
        raise TemplateLimitError(f"{limits.MAX_TEMPLATE_TEXT:,} characters built for one chat")


def _check(length: int) -> None:
    if length > limits.MAX_TEMPLATE_VALUE:
        raise TemplateLimitError(f"{limits.MAX_TEMPLATE_VALUE:,} characters in one value")
