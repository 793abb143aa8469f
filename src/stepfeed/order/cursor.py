"""Cursors, and the steps that lead from one cursor to another."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stepfeed._samples import Samples
from stepfeed._types import Floats, Ints
from stepfeed.order.samplers.base import Sampler
from stepfeed.sampling.credits import Credits

# Columns of `Cursor.given`.
SAMPLES, TOKENS, MEASURE = range(3)


@dataclass(eq=False, slots=True)
class Cursor:
    """A point between two steps, with all that the rest of the run depends on. Immutable."""

    step: int  # the next one
    tokens: int
    given: Ints  # so far, a row a source; its samples are also its position
    credits: Credits
    samplers: tuple[Sampler, ...]
    scale: int  # measures are in units of 10^-scale
    removed: Mapping[str, Any] = field(default_factory=dict)  # the records of absent sources

    def has_ended(self, source: int) -> bool:
        sampler = self.samplers[source]
        return bool(sampler.is_last and self.given[source, SAMPLES] >= sampler.stop)


@dataclass(eq=False, slots=True)
class StepRange:
    """One or more steps in a row, under the same weights."""

    samples: Samples
    ends: Ints  # of each step, in `samples`
    weights: Floats  # as the recipe asks, whichever sources have ended
    opened: list[Sampler]  # those that took over from another on the way
    before: Cursor
    after: Cursor

    @property
    def target_shares(self) -> Floats:
        relative: Floats = self.weights / self.weights.max()
        return relative / float(relative.sum())
