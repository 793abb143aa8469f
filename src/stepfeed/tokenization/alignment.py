"""Spans of characters -> the tokens that touch them. Version 1 of tokenizers gives no offsets."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepfeed._types import Ints
from stepfeed.tokenization.tokenizer import Tokenizer


def touched(
    tokenizer: Tokenizer, text: str, ids: NDArray[Any], spans: Sequence[tuple[int, int]]
) -> NDArray[np.bool_]:
    """Return which of the tokens of `text` lie in one of the spans, or across an end of one."""
    edges = [edge for span in spans for edge in span]
    if (ends := _token_ends(tokenizer.spellings(ids), text.encode())) is None:
        token_edges = _by_prefixes(tokenizer, text, ids, edges)
    else:
        if not text.isascii():
            edges = list(accumulate(len(text[a:b].encode()) for a, b in pairwise([0, *edges])))
        starts = np.concatenate([[0], ends[:-1]])
        found = starts.searchsorted(edges)
        found[::2] = np.minimum(found[::2], ends.searchsorted(edges[::2], side="right"))
        token_edges = found.tolist()
    is_touched = np.zeros(len(ids), bool)
    for start, stop in zip(token_edges[::2], token_edges[1::2], strict=True):
        is_touched[start:stop] = True
    return is_touched


def _token_ends(spellings: list[bytes], text: bytes) -> Ints | None:
    """Return the byte at which each token ends; None if the tokens do not spell the text."""
    if b"".join(spellings) == text:
        return np.fromiter(map(len, spellings), np.int64, len(spellings)).cumsum()
    ends, place = [], 0
    for spelling in spellings:
        if not text.startswith(spelling, place):
            # SentencePiece adds a space after a special token, and some of those swallow space.
            spelling = spelling.removeprefix(b" ")
            while not text.startswith(spelling, place):
                if not text[place : place + 1].isspace():
                    return None
                place += 1
        ends.append(place := place + len(spelling))
    return np.array(ends, np.int64)


def _by_prefixes(tokenizer: Tokenizer, text: str, ids: NDArray[Any], edges: list[int]) -> list[int]:
    """Far slower, but right for a tokenizer that changes the text, as by making it lower case."""
    token_edges = []
    for number, prefix in enumerate(tokenizer.encode([text[:edge] for edge in edges])):
        common = min(len(prefix), len(ids))
        differences = np.flatnonzero(prefix[:common] != ids[:common])
        token_edges.append(int(differences[0]) + number % 2 if len(differences) else common)
    return token_edges
