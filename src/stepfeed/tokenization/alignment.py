"""Spans of characters -> the tokens that touch them. Version 1 of tokenizers gives no offsets."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepfeed._types import Ints
from stepfeed.tokenization.tokenizer import Tokenizer

_MARGIN = 64  # characters at each end of an excerpt, whose tokens may not be those of the whole


def touched(
    tokenizer: Tokenizer, text: str, ids: NDArray[Any], spans: Sequence[tuple[int, int]]
) -> NDArray[np.bool_]:
    """Return which of the tokens of `text` lie in one of the spans, or across an end of one."""
    edges = [edge for span in spans for edge in span]
    if (ends := _token_ends(tokenizer.spellings(ids), text.encode())) is None:
        token_edges = _by_encoding(tokenizer, text, ids, edges)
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


def _by_encoding(tokenizer: Tokenizer, text: str, ids: NDArray[Any], edges: list[int]) -> list[int]:
    """Slower, but right for a tokenizer that changes the text, as by making it lower case.

    The tokens from one edge to the next are counted in an excerpt, so the work stays linear.
    """
    token_edges, done = [], 0
    for number, (previous, edge) in enumerate(pairwise([0, *edges])):
        start = max(previous - _MARGIN, 0)
        stops = edge + _MARGIN, previous, edge
        excerpt, before, upto = tokenizer.encode([text[start:stop] for stop in stops])
        first, last = _shared(before, excerpt), _shared(upto, excerpt)
        if np.array_equal(excerpt[first : last + 1], ids[done : done + last + 1 - first]):
            done += last - first
        else:  # the excerpt starts or stops in a very long word
            [upto] = tokenizer.encode([text[:edge]])
            done = last = _shared(upto, ids)
        token_edges.append(done + (number % 2 and last < len(upto)))  # one lies across the end
    return token_edges


def _shared(one: NDArray[Any], other: NDArray[Any]) -> int:
    """Return how many tokens both start with."""
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if len(differences) else length
