"""Deficit counters (credits): the state of both blend rules, one draw at a time.

Weights are whole numbers that sum to `TOTAL_WEIGHT`. After a sample of size s every source gains
weight * s of credit, and the one that gave it loses TOTAL_WEIGHT * s. Sources are numbered in the
order of their names, which settles ties.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepfeed._random import random_word
from stepfeed._types import Floats, Ints
from stepfeed.sampling.odds import draw_source

TOTAL_WEIGHT = 10**12


@dataclass(frozen=True)
class SampledRule:
    key: int
    alpha: float
    epsilon: float  # in the units of the sizes


@dataclass
class Credits:
    # Always whole numbers: Python's when set here, machine numbers when set by a kernel.
    # The array is replaced, never changed, so that a shallow copy is a snapshot.
    values: NDArray[Any]
    draws: int = 0

    @classmethod
    def of(cls, values: Sequence[int], draws: int = 0) -> "Credits":
        return cls(np.array(values, object), draws)

    def as_ints(self) -> list[int]:
        return [int(value) for value in self.values.tolist()]

    def choose(self, weights: Ints, next_sizes: Sequence[int], rule: SampledRule | None) -> int:
        """Return the source whose turn it is: drawn by `rule`, or by the exact rule if None."""
        if rule is not None:
            word = random_word(np.uint64(rule.key), np.array([self.draws], np.uint64))
            return draw_source(
                weights,
                self.values.astype(np.float64),
                0,
                len(weights),
                rule.alpha,
                rule.epsilon * TOTAL_WEIGHT,
                (int(word[0]) >> 11) / 2**53,
                np.empty(len(weights)),
            )
        # Worst-case fair weighted queueing: of the eligible sources, the first to fall behind.
        accounts = zip(weights.tolist(), self.as_ints(), next_sizes, strict=True)
        return min(
            (max(0, -(credit // weight)), -((credit - TOTAL_WEIGHT * size) // weight), source)
            for source, (weight, credit, size) in enumerate(accounts)
            if weight
        )[2]

    def charge(self, weights: Ints, source: int, size: int | Fraction) -> None:
        """Account for a sample that `source` gave."""
        gains = [int(weight * size) for weight in weights.tolist()]
        gains[source] -= sum(gains)
        self._add(gains)
        self.draws += 1

    def share_out(self, weights: Ints, credit: int) -> None:
        """Spread the credit of a source that is gone over the others, by their weights."""
        gains = [weight * credit // TOTAL_WEIGHT for weight in weights.tolist()]
        gains[int(weights.argmax())] += credit - sum(gains)
        self._add(gains)

    def retire(self, weights: Ints, source: int) -> None:
        """Close the account of an ended source. `weights` are the new ones, without it."""
        credits = self.as_ints()
        credit, credits[source] = credits[source], 0
        self.values = np.array(credits, object)
        self.share_out(weights, credit)

    def _add(self, gains: list[int]) -> None:
        self.values = np.array(self.as_ints(), object) + np.array(gains, object)


def round_weights(weights: Floats) -> Ints:
    """Return whole weights that sum to `TOTAL_WEIGHT`, at least 1 where positive; or all 0.

    >>> round_weights(np.array([1.0, 0.0, 3.0]))
    array([250000000000,            0, 750000000000])
    """
    live = weights > 0
    if not live.any():
        return np.zeros(len(weights), np.int64)
    relative = weights / weights.max()
    exact = relative / math.fsum(relative.tolist()) * TOTAL_WEIGHT
    whole: Ints = np.maximum(exact.astype(np.int64), live)
    missing = TOTAL_WEIGHT - int(whole.sum())
    if missing > 0:
        whole[np.argsort(np.where(live, whole - exact, 2), kind="stable")[:missing]] += 1
    else:
        whole[whole.argmax()] += missing
    return whole
