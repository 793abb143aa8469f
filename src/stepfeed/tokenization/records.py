"""Records -> flat arrays of tokens and labels."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import filterfalse
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepfeed._types import IGNORED, Ints
from stepfeed.collate.fields import is_absent, shown
from stepfeed.collate.tokens import TokenRow
from stepfeed.errors import BadRecordError
from stepfeed.readers import blocks
from stepfeed.readers.fields import LIST_FIELDS
from stepfeed.tokenization.columns import FlatTokens, plain_tokens, table_records
from stepfeed.tokenization.shapes import Shape, kept_of, token_sample, values_of
from stepfeed.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class Encoded:
    """The good records of a batch, and what was wrong with the others."""

    tokens: FlatTokens
    bad: dict[int, str] = field(default_factory=dict)  # by position
    rows: Sequence[TokenRow] = ()  # only if some have fields that go into the batch


def encode_records(
    records: Any, shape: Shape, tokenizer: Tokenizer | None, skips_empty: bool
) -> Encoded:
    """Encode a list or an Arrow table of records, of any shape but "record"."""
    keep = (shape.fields.keep or ()) if shape.kind == "tokens" else tuple(shape.fields.kinds)
    if not isinstance(records, list):
        if shape.kind == "tokens" and shape.fields.is_plain:
            plain = plain_tokens(records, shape.names[0])
            if plain and (not skips_empty or np.diff(plain.offsets).all()):
                return Encoded(plain)
        records = table_records(records, [*shape.names, *LIST_FIELDS, *keep])
    bad: dict[int, str] = {}

    def each(function: Callable[[Any], Any]) -> dict[int, Any]:
        results = {}
        for position, record in enumerate(records):
            try:
                if position not in bad:
                    results[position] = function(record)
            except BadRecordError as error:
                bad[position] = str(error)
        return results

    def token_row(record: Any) -> TokenRow:
        row = shape.fields.row(token_sample(record, shape.names, keep))
        if skips_empty and not len(row.ids):
            raise BadRecordError("it has no tokens")
        return row

    if shape.kind == "tokens" or tokenizer is None:
        return _joined(list(each(token_row).values()), bad)
    kept = each(lambda record: shape.fields.row(kept_of(record, keep)).per_sample) if keep else {}
    if shape.kind != "text":
        answered = each(lambda record: _answered_row(tokenizer, record, shape))
        rows = [row._replace(per_sample=kept.get(at, {})) for at, row in answered.items()]
        return _joined(rows, bad)
    texts = (None if bad else _plain_texts(records, shape.names)) or each(
        lambda record: _text(values_of(record, shape.names)[0], shape.names)
    )
    tokens = _encode_texts(tokenizer, list(texts.values()))
    pieces = zip(texts, np.split(tokens.ids, tokens.offsets[1:-1]), strict=False) if keep else ()
    return Encoded(tokens, bad, [TokenRow(ids, per_sample=kept[at]) for at, ids in pieces])


def _joined(rows: Sequence[TokenRow], bad: dict[int, str]) -> Encoded:
    def flat(arrays: Iterable[NDArray[Any]]) -> Ints:
        return np.concatenate([np.empty(0, np.int64), *arrays], dtype=np.int64, casting="unsafe")

    labels = None
    if any(row.labels is not None for row in rows):
        labels = flat(row.ids if row.labels is None else row.labels for row in rows)
    offsets = np.cumsum([0, *(len(row.ids) for row in rows)], dtype=np.int64)
    has_fields = any(row.per_token or row.per_sample for row in rows)
    tokens = FlatTokens(offsets, flat(row.ids for row in rows), labels)
    return Encoded(tokens, bad, rows if has_fields else ())


def _text(value: Any, names: Sequence[str]) -> str:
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


def _plain_texts(records: Sequence[Any], names: tuple[str, ...]) -> dict[int, str] | None:
    """Take the texts with no call for each, or return None if any needs a closer look."""
    try:
        texts = list(map(itemgetter(*names), records)) if names else records
        if not all(map(_is_unicode, filterfalse(str.isascii, texts))):
            return None
    except (KeyError, TypeError, IndexError):
        return None
    fits = all(texts) and max(map(len, texts), default=0) <= blocks.MAX_RECORD_BYTES
    return dict(enumerate(texts)) if fits else None


def _encode_texts(tokenizer: Tokenizer, texts: list[str]) -> FlatTokens:
    end = _missing_end(tokenizer)
    rows = tokenizer.encode(texts, framed=True)
    pieces = [end] * (2 * len(rows) + 1)
    pieces[1::2] = rows
    # A tokenizer's ids have 32 bits, whatever type they come in.
    ids = np.concatenate(pieces, dtype=np.uint32, casting="unsafe")[len(end) :]
    offsets = np.cumsum([0, *map(len, rows)]) + len(end) * np.arange(len(rows) + 1)
    return FlatTokens(offsets, ids)


def _missing_end(tokenizer: Tokenizer) -> Ints:
    """Return the end-of-text token, unless the tokenizer puts it after every text by itself."""
    frame = tokenizer.encode([""], framed=True)[0].tolist()
    # A lone token that also begins a text is a start token with the same id.
    if (
        frame[-1:]
        == [tokenizer.end_of_text]
        == tokenizer.encode(["a"], framed=True)[0][-1:].tolist()
    ):
        return np.empty(0, np.int64)
    return np.array([tokenizer.end_of_text], np.int64)


def _answered_row(tokenizer: Tokenizer, record: Any, shape: Shape) -> TokenRow:
    """Encode a chat, or a prompt and its completion, with labels on the answers alone."""
    from stepfeed.tokenization.chat import encode_chat

    values = [_as_list(value) for value in values_of(record, shape.names)]
    tools = _as_list(record.get("tools")) if shape.names else None
    if shape.kind == "chat":
        ids, is_answer = encode_chat(tokenizer, values[0], tools)
    elif all(isinstance(value, list) for value in values):
        ids, is_answer = encode_chat(tokenizer, values[0] + values[1], tools, len(values[0]))
    else:
        prompt = values[0] if values[0] == "" else _text(values[0], shape.names)
        ids, is_answer = _encode_pair(tokenizer, prompt, _text(values[1], shape.names[1:]))
    return TokenRow(ids, np.where(is_answer, ids.astype(np.int64), IGNORED))


def _as_list(value: Any) -> Any:
    """Undo what pandas does to a column of lists: arrays at every depth, and NaN for a gap."""
    if isinstance(value, np.ndarray | list):
        return [_as_list(each) for each in (value if isinstance(value, list) else value.tolist())]
    if isinstance(value, dict):
        return {key: _as_list(each) for key, each in value.items()}
    return None if is_absent(value) else value


def _encode_pair(
    tokenizer: Tokenizer, prompt: str, completion: str
) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    asked, whole = tokenizer.encode([prompt, prompt + completion], framed=True)
    if asked[-1:].tolist() == whole[-1:].tolist() == [tokenizer.end_of_text]:
        asked, whole = asked[:-1], whole[:-1]
    answer = whole[len(asked) :]
    if not np.array_equal(whole[: len(asked)], asked):
        # A token lies across the seam. The model must see the prompt as it will when it is used.
        answer = _encode_continuation(tokenizer, completion)
    ids = np.concatenate([asked, answer, [tokenizer.end_of_text]], dtype=np.int64)
    return ids, np.arange(len(ids)) >= len(asked)


def _encode_continuation(tokenizer: Tokenizer, text: str) -> NDArray[Any]:
    """Encode after a line break, since SentencePiece puts a space at the start of a text."""
    alone, lead, led = tokenizer.encode([text, "\n", f"\n{text}"])
    return led[len(lead) :] if np.array_equal(led[: len(lead)], lead) else alone
