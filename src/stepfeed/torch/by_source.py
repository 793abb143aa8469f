"""Each source's mean loss, and each group's."""

from collections.abc import Mapping

from stepfeed._types import Floats
from stepfeed.recipe.tree import within


class BySource(dict[str, float]):
    """A dict of the sources that had targets. Indexed by a group's name, it gives the group's mean.

    >>> import numpy as np
    >>> losses = BySource.of({"web/a": np.array([2.0, 1]), "web/b": np.array([18.0, 3])})
    >>> losses, losses["web"]
    ({'web/a': 2.0, 'web/b': 6.0}, 5.0)
    """

    _counts: Mapping[str, float]

    @classmethod
    def of(cls, fractions: Mapping[str, Floats]) -> dict[str, float]:
        """`fractions` has each source's summed loss, and its count."""
        counts = {name: float(count) for name, (_, count) in fractions.items() if count}
        means = {name: float(fractions[name][0] / count) for name, count in counts.items()}
        if not any("/" in name for name in means):
            return means  # which `torch.load` takes back from a checkpoint
        with_groups = cls(means)
        with_groups._counts = counts
        return with_groups

    def __missing__(self, group: str) -> float:
        if not (names := within(group, self._counts)):
            raise KeyError(group)
        total = sum(self[name] * self._counts[name] for name in names)
        return total / sum(self._counts[name] for name in names)
