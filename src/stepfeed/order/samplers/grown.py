"""Drawing in epochs from a source to which files were appended in the middle of one.

The new samples are shuffled together with those that the epoch had left. Later epochs are as if the
files had always been there.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from stepfeed._random import derive_key
from stepfeed._samples import EPOCH, ROW
from stepfeed._types import Ints
from stepfeed.order.samplers.base import Sampler
from stepfeed.order.samplers.epochs import Epochs
from stepfeed.order.samplers.windows import WindowDraw
from stepfeed.sampling.shuffle import shuffled_at
from stepfeed.sources.pieces import Pieces
from stepfeed.sources.source import OpenSource

GROWN = "grown"  # a state's key


class Growth(NamedTuple):
    extent: int  # the rows before it
    given: int  # how far into the epoch the source was


class Grown(Epochs):
    def __init__(
        self, source: OpenSource, extent: int, epoch: int, growths: Sequence[Sequence[int]]
    ) -> None:
        super().__init__(source, extent)
        self.grown_in = epoch
        self.growths = [Growth(*each) for each in growths]
        # Level k is the order after k growths.
        self._levels = [*(source.first_episodes(g.extent) for g in self.growths), self.pieces]
        self.first_position = epoch * len(self.pieces) + self._start(len(growths))

    def marks(self) -> dict[str, Any]:
        return {GROWN: [self.grown_in, *map(list, self.growths)]}

    def write(self, position: int, table: Ints) -> None:
        first = position - self.grown_in * len(self.pieces)
        count = min(max(len(self.pieces) - first, 0), len(table))
        if count:
            table[:count, ROW:EPOCH] = self._spans(len(self.growths), first + np.arange(count))
            table[:count, EPOCH] = self.grown_in
        if count < len(table):
            super().write(position + count, table[count:])

    def supply(self, position: int, tokens: int, in_tokens: bool) -> float:
        if in_tokens and self.grown_in and (epoch := self.epoch):  # the earlier ones were shorter
            tokens = -(-position // epoch.pieces) * epoch.tokens
        return super().supply(position, tokens, in_tokens)

    def _spans(self, level: int, places: Ints) -> Ints:
        """Return the row, start and stop at some places of the epoch, as of a level."""
        if level == 0:
            items = self._permuted(self._key, len(self._levels[0]), places)
            return np.column_stack(self._levels[0].locate(items))
        old, new = self._levels[level - 1 : level + 1]
        given, start = self.growths[level - 1].given, self._start(level)
        key = derive_key("growth", self.source.recipe.seed, self.source.name, level)
        items = self._permuted(key, len(new) - start, places - start)
        is_old = items < len(old) - given
        spans = np.empty((len(places), 3), np.int64)
        spans[is_old] = self._spans(level - 1, given + items[is_old])
        spans[~is_old] = np.column_stack(new.locate(start + items[~is_old]))
        if start < given:  # the rest of the lengthened sample overlaps its old part by one token
            spans[items == len(old) - given, 1] = _last_stop(old, len(old)) - 1
        return spans

    def _start(self, level: int) -> int:
        """Return the place in the epoch from which a level's order holds.

        Under `concat`, new rows lengthen the last sample. What they add to it is one more sample
        in this epoch, which takes a place from those already given.
        """
        old, new = self._levels[level - 1 : level + 1]
        is_lengthened = _last_stop(new, len(old)) > _last_stop(old, len(old))
        return self.growths[level - 1].given - is_lengthened

    def _permuted(self, key: int, length: int, places: Ints) -> Ints:
        if not self.source.recipe.shuffle:
            return places
        return shuffled_at(key, length, self.grown_in, places)


def with_growth(sampler: Sampler, record: dict[str, Any]) -> Sampler:
    """Return a restored sampler, with the growths that its record has."""
    if GROWN not in record or not isinstance(sampler, Epochs):
        return sampler
    epoch, *growths = record[GROWN]
    return Grown(sampler.source, sampler.extent, epoch, growths)


def after_growth(old: Sampler, position: int) -> tuple[Sampler, int]:
    """Return the sampler over all of the source that goes on from `old`, and its position."""
    if isinstance(old, WindowDraw):  # it slides on to the new rows, even if it had ended
        return replace(old, is_last=old.slider.is_last(old.index)), position
    assert isinstance(old, Epochs)
    # The epoch of the last sample, so that a source that has ended still gives its new rows.
    epoch, last = divmod(position - 1, len(old.pieces))
    growths = [Growth(old.extent, last + 1)]
    if isinstance(old, Grown) and position == old.first_position:  # it has given nothing since
        epoch, growths = old.grown_in, old.growths
    elif isinstance(old, Grown) and epoch == old.grown_in:
        growths = old.growths + growths
    elif not position:
        return Epochs.start(old.source), 0
    grown = Grown(old.source, old.source.extent, epoch, growths)
    return grown, grown.first_position


def _last_stop(pieces: Pieces, count: int) -> int:
    """Return where the last of the first `count` pieces stops."""
    return int(pieces.locate(np.array([count - 1]))[2][0])
