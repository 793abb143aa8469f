"""A dataset as a metadataset names it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stepfeed.errors import DataError


class Subset(NamedTuple):
    """A range of a split's samples, and then a share of that. It rounds as Energon does."""

    first: int = 0
    stop: int | None = None
    low: float = 0.0
    high: float = 1.0

    def narrowed(self, outer: "Subset") -> "Subset":
        """Apply the share of an outer subset to this one.

        >>> Subset(low=0.5).narrowed(Subset(high=0.5)).rows(100, "s")
        range(50, 75)
        """
        if outer == Subset():
            return self
        width = self.high - self.low
        return self._replace(low=self.low + outer.low * width, high=self.low + outer.high * width)

    def rows(self, count: int, source: str) -> range:
        stop = count if self.stop is None else self.stop
        if not self.first <= stop <= count:
            raise DataError(
                f"source {source!r} has {count:,} samples, but its `subset` reaches to "
                f"{max(self.first, stop):,}: lower that, or write `end`"
            )
        length = stop - self.first
        return range(self.first + int(length * self.low), self.first + int(length * self.high))


@dataclass(frozen=True)
class Reference:
    """A path, and what a metadataset says about the data there."""

    path: str
    subset: Subset = field(default_factory=Subset)
    subflavors: Mapping[str, Any] = field(default_factory=dict)
    repetitions: float | None = None  # under `blend_epochized`
    dataset_config: str | None = None
    split_config: str | None = None

    def __fspath__(self) -> str:
        return self.path
