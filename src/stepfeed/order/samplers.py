"""A source's samples as a function of position: all its epochs, or one window at a time."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from stepfeed._random import derive_key
from stepfeed._samples import EPOCH, ROW, START, STOP
from stepfeed._types import Ints
from stepfeed.sampling.shuffle import shuffled
from stepfeed.sources.pieces import Pieces
from stepfeed.sources.source import OpenSource

ENDLESS = 2**62


@dataclass(frozen=True, eq=False)
class Epochs:
    """Passes over the first `extent` episodes, each in an order of its own."""

    source: OpenSource
    extent: int
    is_last = True

    @cached_property
    def pieces(self) -> Pieces:
        return self.source.first_episodes(self.extent)

    @cached_property
    def stop(self) -> int:
        epochs = self.source.spec.epochs or (1 if self.source.recipe.steps is None else math.inf)
        if epochs == math.inf:
            return ENDLESS
        samples = Fraction(epochs) * len(self.pieces) + Fraction(1, 10**4)  # 1/3 of 300 is 100
        return min(max(int(samples), 1), ENDLESS)

    @cached_property
    def _key(self) -> int:
        return derive_key("shuffle", self.source.recipe.seed, self.source.name)

    def write(self, position: int, table: Ints) -> None:
        """Fill a table of samples, but for their source, with those from `position` on."""
        length, count = len(self.pieces), len(table)
        epoch, offset = divmod(position, length)
        if self.source.recipe.shuffle:
            pieces = shuffled(self._key, length, position, count)
        else:
            pieces = np.arange(offset, offset + count) % length
        table[:, ROW], table[:, START], table[:, STOP] = self.pieces.locate(pieces)
        within_one = offset + count <= length
        table[:, EPOCH] = epoch if within_one else np.arange(position, position + count) // length


@dataclass(frozen=True, eq=False)
class WindowDraw:
    """The samples drawn from one window, which are positions [first, stop) of their source."""

    source: OpenSource
    index: int  # -1 before the first window
    begin: int  # its episodes are [begin, end)
    fresh: int  # and those from here on were in no earlier window
    end: int
    first: int
    stop: int
    is_last: bool

    @cached_property
    def pieces(self) -> Pieces:
        return self.source.window_pieces(self.begin, self.end)

    @cached_property
    def new_rows(self) -> int:
        return len(self.source.episode_rows(self.fresh, self.end))

    def write(self, position: int, table: Ints) -> None:
        source = self.source
        key = derive_key("window", source.recipe.seed, source.name, self.index)
        pieces = shuffled(key, len(self.pieces), position - self.first, len(table))
        rows, starts, stops = self.pieces.locate(pieces)
        table[:, ROW], table[:, START], table[:, STOP], table[:, EPOCH] = (
            rows,
            starts,
            stops,
            self.index,
        )
        max_length = source.policy.max_length
        if max_length is not None and source.policy.limit is None:  # new rows have no survey
            longest = stops.argmax()
            if stops[longest] > max_length:
                raise source.too_long(rows[longest], stops[longest], "max_length", max_length)


Sampler = Epochs | WindowDraw


def first_sampler(source: OpenSource) -> Sampler:
    if source.spec.window is None:
        return Epochs(source, source.extent)
    return WindowDraw(source, -1, 0, 0, 0, 0, 0, is_last=False)


def table_of(sampler: Sampler, source: int, position: int, count: int) -> Ints:
    """Return up to `count` samples from `position` on, as rows of a `Samples` table."""
    table = np.full((min(count, sampler.stop - position), 5), source, np.int64)
    if len(table):
        sampler.write(position, table)
    return table
