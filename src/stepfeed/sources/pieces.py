"""Rows -> samples, under `max_length`: a row gives one piece, several, or none.

Pieces are numbered in the order of their rows. Only oversize rows need a table.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stepfeed._digest import digest
from stepfeed._types import Ints
from stepfeed.indexing.cache import cached_array
from stepfeed.stores.protocol import Column, RowList

_CHUNK = 2**17
_CACHED_FROM = 2**20  # rows; fewer take a few milliseconds to survey
_PROBES = 1024


class Survey(NamedTuple):
    """What some rows come to, once cut."""

    pieces: int
    tokens: int
    oversize: int  # rows over max_length
    dropped_tokens: int
    longest: int  # of the rows, before any cut
    longest_row: int


@dataclass(frozen=True)
class OversizePolicy:
    max_length: int | None
    oversize: str

    @property
    def limit(self) -> int | None:
        """The length that pieces are held to, if any."""
        return None if self.oversize == "error" else self.max_length


@dataclass(frozen=True, eq=False)
class Pieces:
    sizes: Column
    rows: range | RowList
    policy: OversizePolicy
    survey: Survey | None = None  # without one, each row is one piece
    # For each row that is split or skipped: its position in `rows`, its first piece, and the piece
    # after its last. A made-up row comes first, so that every piece has one at or before it.
    table: Ints | None = None

    def __len__(self) -> int:
        return len(self.rows) if self.survey is None else self.survey.pieces

    def locate(self, pieces: Ints) -> tuple[Ints, Ints, Ints]:
        """Return the row, start and stop of each piece."""
        limit = self.policy.limit
        positions, starts = pieces, np.zeros(len(pieces), np.int64)
        if self.table is not None and limit is not None:
            cut_positions, firsts, ends = self.table
            nearest = firsts.searchsorted(pieces, side="right") - 1
            past = pieces - ends[nearest] + 1
            positions = cut_positions[nearest] + np.maximum(past, 0)
            starts = np.where(past > 0, 0, (pieces - firsts[nearest]) * (limit - 1))
        rows = rows_at(self.rows, positions)
        stops = self.sizes[rows]
        return rows, starts, stops if limit is None else np.minimum(stops, starts + limit)

    def chunks(self, size: int = _CHUNK) -> Iterator[tuple[Ints, Ints, Ints]]:
        """Locate every piece in order, in bounded memory."""
        return map(self.locate, _in_chunks(len(self), size))


def rows_at(rows: range | RowList, positions: Ints) -> Ints:
    if isinstance(rows, range):
        return positions + rows.start if rows.start else positions
    return rows[positions]


def surveyed(
    sizes: Column,
    rows: range | RowList,
    policy: OversizePolicy,
    cache: Path | None = None,
    key: str = "",
) -> Pieces:
    """Go through the sizes of `rows`. With a cache, many rows are gone through only once."""
    if cache is None or len(rows) <= _CACHED_FROM:
        packed = _survey(sizes, rows, policy)
    else:
        # The probe guards against a store whose fingerprint stays when its sizes change.
        probe = sizes[rows_at(rows, np.arange(_PROBES) * (len(rows) // _PROBES))].tolist()
        key = digest("pieces", key, len(rows), probe, policy.max_length, policy.oversize)
        packed = cached_array(cache, key, lambda: [_survey(sizes, rows, policy)])
    header = len(Survey._fields)
    table = packed[header:].reshape(3, -1)
    survey = Survey(*packed[:header].tolist())
    return Pieces(sizes, rows, policy, survey, table if table.shape[1] > 1 else None)


def _survey(sizes: Column, rows: range | RowList, policy: OversizePolicy) -> Ints:
    """Return the fields of `Survey`, followed by the rows of the table."""
    tokens = longest = longest_row = 0
    long_positions, long_sizes = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    for positions in _in_chunks(len(rows), _CHUNK):
        chunk_rows = rows_at(rows, positions)
        chunk = sizes[chunk_rows]
        tokens += int(chunk.sum())
        largest = int(chunk.argmax())
        if chunk[largest] > longest:
            longest, longest_row = int(chunk[largest]), int(chunk_rows[largest])
        if policy.limit is not None and chunk[largest] > policy.limit:
            over = chunk > policy.limit
            long_positions.append(positions[over])
            long_sizes.append(chunk[over])

    positions, lengths = np.concatenate(long_positions), np.concatenate(long_sizes)
    counts, dropped = np.ones(len(lengths), np.int64), 0
    if policy.limit is not None:
        if policy.oversize == "split":  # pieces overlap by one token, so that no target is lost
            counts = -(-(lengths - 1) // (policy.limit - 1))
            tokens += int((counts - 1).sum())
        elif policy.oversize == "skip":
            counts, dropped = counts - 1, int(lengths.sum())
        else:
            dropped = int((lengths - policy.limit).sum())
    pieces = len(rows) + int((counts - 1).sum())
    survey = Survey(pieces, tokens - dropped, len(lengths), dropped, longest, longest_row)

    positions, counts = positions[counts != 1], counts[counts != 1]
    ends = positions + 1 + np.cumsum(counts - 1)
    return np.concatenate([survey, [-1], positions, [-1], ends - counts, [0], ends], dtype=np.int64)


def _in_chunks(count: int, size: int) -> Iterator[Ints]:
    return (np.arange(first, min(first + size, count)) for first in range(0, count, size))
