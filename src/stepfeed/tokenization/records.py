"""Records -> flat arrays of tokens and labels."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import filterfalse
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepfeed._types import IGNORED, Ints
from stepfeed.readers import blocks
from stepfeed.tokenization.shapes import (
    LIST_FIELDS,
    MISSING,
    PER_TOKEN_FIELDS,
    BadRecordError,
    Shape,
    find_field,
    lacks,
    match_name,
    table_records,
)
from stepfeed.tokenization.tokenizer import Tokenizer

_Row = tuple[NDArray[Any], NDArray[Any] | None]  # ids, and labels unless they are the ids


@dataclass(frozen=True)
class Encoded:
    """The tokens of the k-th good record are `ids[offsets[k]:offsets[k + 1]]`."""

    offsets: Ints
    ids: NDArray[Any]
    labels: NDArray[Any] | None
    bad: dict[int, str]  # why each bad record was left out, by position


def encode_records(records: Any, shape: Shape, tokenizer: Tokenizer | None) -> Encoded:
    """Encode a list or an Arrow table of records, of any shape but "record"."""
    if hasattr(records, "to_pylist"):
        if shape.kind == "tokens" and (encoded := _plain_token_columns(records, shape.names[0])):
            return encoded
        records = table_records(records, [*shape.names, *LIST_FIELDS])
    bad: dict[int, str] = {}

    def each(function: Callable[[Any], Any]) -> dict[int, Any]:
        results = {}
        for position, record in enumerate(records):
            try:
                results[position] = function(record)
            except BadRecordError as error:
                bad[position] = str(error)
        return results

    if shape.kind == "tokens" or tokenizer is None:
        return _joined(each(lambda record: _token_row(record, shape.names)), bad)
    if shape.kind != "text":
        return _joined(each(lambda record: _answered_row(tokenizer, record, shape)), bad)
    texts = _plain_texts(records, shape.names) or each(
        lambda record: _text(_fields(record, shape.names)[0], shape.names)
    )
    return _encode_texts(tokenizer, texts, bad)


def _joined(rows: Mapping[int, _Row], bad: dict[int, str]) -> Encoded:
    def flat(arrays: Iterable[NDArray[Any]]) -> Ints:
        return np.concatenate([np.empty(0, np.int64), *arrays], dtype=np.int64)

    labels = None
    if any(own is not None for _, own in rows.values()):
        labels = flat(ids if own is None else own for ids, own in rows.values())
    offsets = np.cumsum([0, *(len(ids) for ids, _ in rows.values())], dtype=np.int64)
    ids = flat(ids for ids, _ in rows.values())
    return Encoded(offsets, ids, labels, bad)


def _fields(record: Any, names: tuple[str, ...]) -> list[Any]:
    if not names:
        return [record]
    if not isinstance(record, dict | Mapping):
        raise BadRecordError(f"the record is {_shown(record)}, not an object with fields")
    values = [find_field(record, name) for name in names]
    for name, value in zip(names, values, strict=True):
        if value is MISSING:
            raise BadRecordError(lacks(repr(name), record))
    return values


def _text(value: Any, names: Sequence[str]) -> str:
    is_text = isinstance(value, str) and (value.isascii() or _is_unicode(value))
    if is_text and 0 < len(value) <= blocks.MAX_RECORD_BYTES:
        return str(value)
    subject = f"the field {names[0]!r}" if names else "the record"
    if is_text and value:
        raise BadRecordError(f"{subject} is over the limit of {blocks.MAX_RECORD_BYTES >> 20} MiB")
    if isinstance(value, bytes) and value:  # some Parquet writers do not mark strings as such
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise BadRecordError(f"{subject} holds bytes that are not UTF-8") from None
    raise BadRecordError(
        f"{subject} is empty" if value == "" else f"{subject} is {_shown(value)}, not text"
    )


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:  # half of a surrogate pair
        return False
    return True


def _shown(value: Any) -> str:
    return "null" if value is None else f"{value!r:.60}"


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


def _encode_texts(tokenizer: Tokenizer, texts: dict[int, str], bad: dict[int, str]) -> Encoded:
    end = _missing_end(tokenizer)
    rows = tokenizer.encode(list(texts.values()), framed=True)
    pieces = [end] * (2 * len(rows) + 1)
    pieces[1::2] = rows
    # A tokenizer's ids have 32 bits, whatever type they come in.
    ids = np.concatenate(pieces, dtype=np.uint32, casting="unsafe")[len(end) :]
    offsets = np.cumsum([0, *map(len, rows)]) + len(end) * np.arange(len(rows) + 1)
    return Encoded(offsets, ids, None, bad)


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


def _answered_row(tokenizer: Tokenizer, record: Any, shape: Shape) -> _Row:
    """Encode a chat, or a prompt and its completion, with labels on the answers alone."""
    from stepfeed.tokenization.chat import encode_chat

    values = _fields(record, shape.names)
    tools = record.get("tools") if shape.names else None
    if shape.kind == "chat":
        ids, is_answer = encode_chat(tokenizer, values[0], tools)
    elif all(isinstance(value, list) for value in values):
        ids, is_answer = encode_chat(tokenizer, values[0] + values[1], tools, len(values[0]))
    else:
        prompt = values[0] if values[0] == "" else _text(values[0], shape.names)
        ids, is_answer = _encode_pair(tokenizer, prompt, _text(values[1], shape.names[1:]))
    return ids, np.where(is_answer, ids.astype(np.int64), IGNORED)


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


def _token_row(record: Any, names: tuple[str, ...]) -> _Row:
    subject = f"the field {names[0]!r}" if names else "the record"
    ids = _integers(_fields(record, names)[0], subject)
    beside = {}
    for name in PER_TOKEN_FIELDS if names else ():
        # A single label is a class, and stays a field like any other.
        if isinstance(values := find_field(record, name), list | tuple | np.ndarray):
            beside[name] = _integers(values, f"the field {name!r}", "biu")
            if len(values) != len(ids):
                raise BadRecordError(f"{name!r} has {len(values):,} values for {len(ids):,} tokens")
    labels = beside.pop("labels", None)
    if labels is not None and ((labels < 0) & (labels != IGNORED)).any():
        raise BadRecordError(f"a label is negative: mask tokens with {IGNORED}")
    is_real = beside.pop("attention_mask", None)
    for mask in beside.values():
        labels = np.where(mask != 0, ids if labels is None else labels, IGNORED)
    if is_real is not None:  # the rest is padding
        ids, labels = ids[is_real != 0], None if labels is None else labels[is_real != 0]
    if not len(ids):
        raise BadRecordError(f"{subject} has no tokens")
    if ids.min() < 0:
        raise BadRecordError(f"{subject} has the negative token {ids.min()}")
    return ids, labels


def _integers(values: Any, subject: str, kinds: str = "iu") -> Ints:
    try:
        array = np.asarray(values)
    except ValueError:  # ragged
        array = np.asarray(None)
    if array.dtype.kind == "f" and ((np.abs(array) < 2**53) & (array == np.floor(array))).all():
        array = array.astype(np.int64)  # as pandas writes a column that once had a gap
    if array.ndim != 1 or (len(array) and (array.dtype.kind not in kinds or array.max() >= 2**63)):
        raise BadRecordError(f"{subject} is {_shown(values)}, not a list of 64-bit integers")
    return array.astype(np.int64)


def _plain_token_columns(table: Any, name: str) -> Encoded | None:
    """Take tokens from a table with no loop, or return None if any row needs a closer look."""
    import pyarrow as pa
    import pyarrow.compute as pc

    columns = {}
    for wanted in (name, *PER_TOKEN_FIELDS):
        if (found := match_name(table.column_names, wanted)) is None:
            continue
        column = table[found].combine_chunks()
        if not pa.types.is_integer(getattr(column.type, "value_type", pa.null())):
            return None
        values = pc.list_flatten(column)
        if column.null_count or values.null_count or pa.types.is_uint64(values.type):
            return None
        arrays = pc.list_value_length(column), values  # `to_numpy` would import pandas
        columns[wanted] = [np.from_dlpack(array) for array in arrays]
    if name not in columns:
        return None
    lengths, ids = columns.pop(name)
    if not all(np.array_equal(lengths, other) for other, _ in columns.values()):
        return None
    labels = columns.pop("labels")[1] if "labels" in columns else None
    if not (
        lengths.all() and ids.min(initial=0) >= 0 and all(m.all() for _, m in columns.values())
    ):
        return None
    if labels is not None and ((labels < 0) & (labels != IGNORED)).any():
        return None
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    return Encoded(offsets, ids, labels, {})
