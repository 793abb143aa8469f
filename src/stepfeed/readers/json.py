"""JSON: a record on each line, an array of records, or records that span lines."""

import codecs
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from pydantic_core import from_json

from stepfeed._corrections import Correction
from stepfeed._settings import ReadSettings
from stepfeed.errors import DataError
from stepfeed.readers import blocks
from stepfeed.readers.blocks import Block, Parsed, in_batches, too_large, where
from stepfeed.readers.streams import TextStream, last_line_end, not_utf8, open_text
from stepfeed.storage.file import File

MAX_NESTING = 200  # the parser's own limit

_SPACE = re.compile(r"[ \t\r\n]*")
_TOO_DEEP = f"it nests deeper than the limit of {MAX_NESTING} levels"
_LONGEST_WORD = 16  # an error this near the end of what was read may be a word cut in two
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_FIND_END = json.JSONDecoder(strict=False, parse_int=len).raw_decode


def read_blocks(file: File, settings: ReadSettings) -> Iterator[Block]:
    with open_text(file) as stream:
        if _is_by_lines(stream.head.lstrip(), file.suffix):
            yield from stream.blocks(last_line_end, _parse_lines)
        else:
            yield from _value_blocks(stream)


def _is_by_lines(head: bytes, suffix: str) -> bool:
    first, _, rest = head.partition(b"\n")
    if head.startswith(b"["):  # one array of records, or a list on each line
        if rest.strip():
            return first.rstrip().endswith(b"]") and rest.lstrip().startswith(b"[")
        return bool(re.match(rb'\[\s*(\d|\{\s*"role")', first)) and suffix != ".json"
    # By lines, a bad record can be skipped; so prefer that, unless a value spans lines.
    return first.strip() != b"{" and "\n" not in first_value(head)[1]


def first_value(head: bytes) -> tuple[Any, str]:
    """Return the value with which some bytes begin, and its text."""
    text = head.decode(errors="replace")
    try:
        value, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return None, ""
    return value, text[:end]


def _value_blocks(stream: TextStream) -> Iterator[Block]:
    """Read the items of arrays, or values that follow each other, without holding them all."""
    unit = "line" if stream.head.strip().count(b"\n") > 2 else "item"
    values = (
        (line if unit == "line" else item, text, len(text))
        for item, (line, text) in enumerate(_Scanner(stream).values(), 1)
    )
    for batch, held in in_batches(values, unit):
        yield Block(partial(_parse_values, batch), stream.progress(), held)


def _parse_lines(first_line: int, text: bytes) -> Parsed:
    lines = io.BytesIO(text).readlines()
    return _parse(range(first_line, first_line + len(lines)), lines, "line")


def _parse_values(unparsed: Parsed) -> Iterable[Parsed]:
    return [_parse(unparsed.places, unparsed.records, unparsed.unit)]


def _parse(places: Sequence[int], texts: Sequence[bytes], unit: str) -> Parsed:
    records, kept, bad = [], [], []
    corrections: tuple[Correction, ...] = ()
    for place, text in zip(places, texts, strict=True):
        # Files that were joined keep their byte-order marks, and DOS ends one with Ctrl-Z.
        text = text.removeprefix(codecs.BOM_UTF8)
        try:
            records.append(from_json(text, cache_strings="keys"))
            kept.append(place)
        except ValueError:
            # Half an emoji is valid JSON, and harmless outside the field that is trained on.
            if _SURROGATE.search(text):
                with suppress(ValueError, RecursionError):
                    records.append(json.loads(text.decode()))
                    kept.append(place)
                    corrections = (Correction.LONE_SURROGATE,)
                    continue
            if text.strip(b" \t\r\n\x1a"):
                bad.append((place, _explain(text.rstrip())))
    return Parsed(records, kept, unit, bad, corrections=corrections)


def _explain(text: bytes) -> str:
    try:
        from_json(text.decode())
    except UnicodeDecodeError as error:
        return not_utf8(error)
    except ValueError as error:
        if "recursion limit" in str(error):
            return _TOO_DEEP
        return f"it is not valid JSON ({str(error).replace(' line 1 ', ' ')})"
    return "it is not valid JSON (a control character follows it)"


class _Scanner:
    """Finds where each value begins and ends, in a window that slides over the file."""

    def __init__(self, stream: TextStream) -> None:
        self._file = stream.file
        self._chunks = codecs.iterdecode(stream.chunks, "utf-8", "surrogateescape")
        self._text = ""
        self._at = 0
        self._line = 1

    def values(self) -> Iterator[tuple[int, bytes]]:
        while sign := self._next_sign():
            if sign != "[":
                yield self._line, self._take_value()
                continue
            self._at += 1
            while self._next_sign() != "]":
                yield self._line, self._take_value()
                if (sign := self._next_sign()) == ",":
                    self._at += 1
                elif sign != "]":
                    raise self._broken("Expecting ',' or ']'" if sign else "it is cut short")
            self._at += 1

    def _next_sign(self) -> str:
        """Pass over white space, and return what follows; "" at the end of the file."""
        while True:
            self._move_to(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _take_value(self) -> bytes:
        while True:
            safe_end = len(self._text) - _LONGEST_WORD
            try:
                end = _FIND_END(self._text, self._at)[1]
            except RecursionError:
                raise self._broken(_TOO_DEEP) from None
            except json.JSONDecodeError as error:
                may_go_on = error.pos > safe_end or error.msg.startswith("Unterminated string")
                if may_go_on and self._read_more():
                    continue
                self._move_to(error.pos)
                raise self._broken(error.msg.removesuffix(" at")) from None
            if end <= safe_end or not self._read_more():
                value = self._text[self._at : end]
                self._move_to(end)
                return value.encode(errors="surrogateescape")

    def _read_more(self) -> bool:
        """Double the window, so that a long value is scanned only a few times."""
        unread = len(self._text) - self._at
        if unread > blocks.MAX_RECORD_BYTES:
            raise too_large(where(self._file, "line", self._line))
        pieces, size = [], 0
        while size <= unread and (chunk := next(self._chunks, None)):
            pieces.append(chunk)
            size += len(chunk)
        if size:
            self._text, self._at = "".join([self._text[self._at :], *pieces]), 0
        return size > 0

    def _move_to(self, end: int) -> None:
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def _broken(self, reason: str) -> DataError:
        return DataError(
            f"{where(self._file, 'line', self._line)}: this is not valid JSON ({reason}), near "
            f"{self._text[self._at : self._at + 20]!r}: mend it, since the records after it "
            "cannot be found"
        )
