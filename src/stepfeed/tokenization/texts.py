"""Documents, and prompts with completions -> tokens, with one start token and one end token."""

import re
from collections.abc import Sequence
from itertools import filterfalse
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepfeed._corrections import Correction
from stepfeed._types import IGNORED
from stepfeed.collate.fields import shown
from stepfeed.collate.tokens import TokenRow
from stepfeed.errors import BadRecordError
from stepfeed.readers import blocks
from stepfeed.tokenization.columns import FlatTokens
from stepfeed.tokenization.tokenizer import Tokenizer

_CHAT_IN_JSON = re.compile(r'(\[\s*)?\{\s*"(role|content|from|value)"\s*:')
_PRINTED = re.compile(r"""(array\()?\[?\{'|\[['"]\{""")  # dicts, or a list of strings of JSON
_SPEAKER = re.compile(
    r"""(role|from)\\?['"]: ?\\?['"](system|user|human|assistant|gpt|model|bot|function_call)\b""",
    re.I,
)


class TextEncoder:
    """Encodes one batch of texts, and notes the corrections that apply to them."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.corrections: set[Correction] = set()
        self._tokenizer = tokenizer
        bare, framed = (tokenizer.encode(["a"], framed=f)[0].tolist() for f in (False, True))
        first = next((n for n in range(len(framed)) if framed[n:][: len(bare)] == bare), 0)
        self.opening: list[int] = framed[:first]  # what the tokenizer puts before a text
        self.closing: list[int] = framed[first + len(bare) :]  # and after it
        end = tokenizer.end_of_text
        self._missing = np.array([] if self.closing[-1:] == [end] else [end], np.int64)

    def documents(self, texts: list[str]) -> FlatTokens:
        rows = self._tokenizer.encode(texts, framed=True)
        if self.may_be_doubled(tokens := self._joined(rows)):
            tokens = self._joined([self._one_end(self._one_start(row)) for row in rows])
        return tokens

    def pair(self, prompt: str, completion: str) -> TokenRow:
        end = self._tokenizer.end_of_text
        encoded = self._tokenizer.encode([prompt, prompt + completion], framed=True)
        asked, whole = map(self._one_start, encoded)
        if self.closing[-1:] == [end]:
            asked, whole = asked[:-1], whole[:-1]
        answer = whole[len(asked) :]
        if not np.array_equal(whole[: len(asked)], asked):
            # A token lies across the seam. The model must see the prompt as it will when used.
            answer = self._continuation(completion)
        if answer[-1:].tolist() == [end]:
            self.corrections.add(Correction.DOUBLED_TOKENS)
            answer = answer[:-1]
        ids = np.concatenate([asked, answer, [end]], dtype=np.int64)
        return TokenRow(ids, np.where(np.arange(len(ids)) >= len(asked), ids, IGNORED))

    def may_be_doubled(self, tokens: FlatTokens) -> bool:
        """Return whether some text seems to have had its start or end token already."""
        starts, stops = tokens.offsets[:-1].astype(np.int64), tokens.offsets[1:].astype(np.int64)
        added = len(self.closing) + len(self._missing)
        has_text = stops - starts > len(self.opening) + added
        firsts = tokens.ids[starts[has_text] + len(self.opening)]
        lasts = tokens.ids[stops[has_text] - added - 1]
        has_end = (lasts == self._tokenizer.end_of_text).any()
        return bool(has_end or np.isin(firsts, self.opening[:1]).any())

    def _one_start(self, row: NDArray[Any]) -> NDArray[Any]:
        count = len(self.opening)
        if not count or row[count : 2 * count].tolist() != self.opening:
            return row
        self.corrections.add(Correction.DOUBLED_TOKENS)
        return row[count:]

    def _one_end(self, row: NDArray[Any]) -> NDArray[Any]:
        """Drop a text's own end token, since one follows it anyway."""
        last = len(row) - len(self.closing) - 1
        if last < len(self.opening) or row[last] != self._tokenizer.end_of_text:
            return row
        self.corrections.add(Correction.DOUBLED_TOKENS)
        return np.delete(row, last)

    def _joined(self, rows: list[NDArray[Any]]) -> FlatTokens:
        end = self._missing
        pieces = [end] * (2 * len(rows) + 1)
        pieces[1::2] = rows
        # A tokenizer's ids have 32 bits, whatever type they come in.
        ids = np.concatenate(pieces, dtype=np.uint32, casting="unsafe")[len(end) :]
        offsets = np.cumsum([0, *map(len, rows)]) + len(end) * np.arange(len(rows) + 1)
        return FlatTokens(offsets, ids)

    def _continuation(self, text: str) -> NDArray[Any]:
        """Encode after a line break, since SentencePiece puts a space at the start of a text."""
        alone, lead, led = self._tokenizer.encode([text, "\n", f"\n{text}"])
        return led[len(lead) :] if np.array_equal(led[: len(lead)], lead) else alone


def is_chat_in_text(text: str) -> bool:
    """Return whether a string is messages, in JSON or as Python prints them."""
    if _PRINTED.match(text):
        return bool(_SPEAKER.search(text))
    return bool(_CHAT_IN_JSON.match(text) and re.search(r'"(role|from)"\s*:', text))


def checked_text(value: Any, names: Sequence[str]) -> str:
    is_text = isinstance(value, str) and (value.isascii() or _is_unicode(value))
    if is_text and 0 < len(value) <= blocks.MAX_RECORD_BYTES:
        return str(value)
    subject = f"the field {names[0]!r}" if names else "the record"
    if is_text and value:
        raise BadRecordError(f"{subject} is over the limit of {blocks.MAX_RECORD_BYTES >> 20} MiB")
    if isinstance(value, str) and value:
        raise BadRecordError(f"{subject} holds half of a surrogate pair, as a cut emoji leaves")
    if isinstance(value, bytes) and value:  # some Parquet writers do not mark strings as such
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise BadRecordError(f"{subject} holds bytes that are not UTF-8") from None
    raise BadRecordError(
        f"{subject} is empty" if value == "" else f"{subject} is {shown(value)}, not text"
    )


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:  # half of a surrogate pair
        return False
    return True


def plain_texts(records: Sequence[Any], names: tuple[str, ...]) -> dict[int, str] | None:
    """Take the texts with no call for each, or return None if any needs a closer look."""
    try:
        texts = list(map(itemgetter(*names), records)) if names else records
        if not all(map(_is_unicode, filterfalse(str.isascii, texts))):
            return None
    except (KeyError, TypeError, IndexError):
        return None
    fits = all(texts) and max(map(len, texts), default=0) <= blocks.MAX_RECORD_BYTES
    return dict(enumerate(texts)) if fits else None
