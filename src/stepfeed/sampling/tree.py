"""Nested blends (hierarchical fair queueing). A flat blend is a tree of one level.

Each group blends its members by the rules of `Credits`, and to its siblings it is one source: its
next sample is that of the member whose turn it is.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepfeed._types import Floats, Ints
from stepfeed.sampling.credits import Credits, SampledRule, round_weights

# Columns of `Tree.table`. A group's members are nodes [FIRST, STOP), and its SOURCE is -1.
PARENT, FIRST, STOP, SOURCE = range(4)


class Tree:
    """Groups and sources, numbered level by level as nodes. The root comes last, and has no weight.

    >>> tree = Tree([("chat", None), ("web", None), ("web/a", "web"), ("web/b", "web")])
    >>> tree.shares(np.array([1.0, 1.0, 3.0, 1.0]))
    array([0.5  , 0.5  , 0.375, 0.125])
    >>> tree.totals(np.array([1, 2, 4]))
    array([1, 6, 2, 4])
    """

    def __init__(self, places: Sequence[tuple[str, str | None]]) -> None:
        """`places` has each name with its group's, in the order that numbers the sources."""
        members: dict[str | None, list[str]] = {}
        for name, group in places:
            members.setdefault(group, []).append(name)
        self.root = len(places)
        self.names = list(members[None])
        self.groups = {self.root: slice(0, len(self.names))}  # each before those within it
        for node, name in enumerate(self.names):  # which grows on the way
            if own := members.get(name):
                self.groups[node] = slice(len(self.names), len(self.names) + len(own))
                self.names += own
        self.nodes = {name: node for node, name in enumerate(self.names)}
        self.leaves = np.array([self.nodes[name] for name, _ in places if name not in members])
        self.table = np.full((self.root + 1, 4), -1, np.int64)
        self.table[self.leaves, SOURCE] = np.arange(len(self.leaves))
        for node, span in self.groups.items():
            self.table[span, PARENT] = node
            self.table[node, FIRST], self.table[node, STOP] = span.start, span.stop
        self.inner = [node for node in self.groups if node != self.root]
        self._parents: list[int] = self.table[:, PARENT].tolist()
        self._depths = {self.root: 0}
        for node in self.inner:
            self._depths[node] = self._depths[self._parents[node]] + 1

    @classmethod
    def flat(cls, count: int) -> "Tree":
        return cls([(str(source), None) for source in range(count)])

    def path(self, source: int) -> Iterator[int]:
        """Yield a source's node, and then those of the groups above it."""
        node = int(self.leaves[source])
        while node != self.root:
            yield node
            node = self._parents[node]

    def totals(self, amounts: NDArray[Any]) -> NDArray[Any]:
        """Return an amount for each node, from one for each source."""
        totals = np.zeros((self.root, *amounts.shape[1:]), amounts.dtype)
        totals[self.leaves] = amounts
        for group in reversed(self.inner):
            totals[group] = totals[self.groups[group]].sum(axis=0)
        return totals

    def shares(self, weights: Floats) -> Floats:
        """Return each node's share of the whole, from its weight among its siblings."""
        shares = np.append(self._live(weights), 1.0)
        for group, members in self.groups.items():
            if largest := shares[members].max():
                relative = shares[members] / largest
                shares[members] = relative / float(relative.sum()) * shares[group]
        return shares[:-1]

    def round(self, weights: Floats, ended: NDArray[np.bool_]) -> Ints:
        """Return whole weights for each group's members, without the sources that have ended."""
        live = weights.copy()
        live[self.leaves[ended]] = 0
        live = self._live(live)
        return np.concatenate([round_weights(live[members]) for members in self.groups.values()])

    def can_draw(self, weights: Ints) -> bool:
        return bool(np.count_nonzero(weights[self.groups[self.root]]))

    def choose(
        self, credits: Credits, weights: Ints, next_sizes: Sequence[int], rule: SampledRule | None
    ) -> int:
        """Return the source whose turn it is: drawn by `rule`, or by the exact rule if None."""
        heads = self.table[:, SOURCE].tolist()
        for group, members in reversed(self.groups.items()):
            if group == self.root or weights[members].any():
                own_rule = rule and replace(rule, key=(rule.key + self._depths[group]) % 2**64)
                sizes = [next_sizes[head] for head in heads[members]]
                own = Credits(credits.values[members], credits.draws)
                heads[group] = heads[members.start + own.choose(weights[members], sizes, own_rule)]
        return int(heads[self.root])

    def charge(self, credits: Credits, weights: Ints, source: int, size: int) -> None:
        """Account for a sample that `source` gave, in each group above it."""
        values = credits.values.astype(object)
        for node in self.path(source):
            members = self.groups[self._parents[node]]
            own = Credits(values[members])
            own.charge(weights[members], node - members.start, size)
            values[members] = own.values
        credits.values, credits.draws = values, credits.draws + 1

    def retire(self, credits: Credits, weights: Ints, ended: NDArray[np.bool_]) -> None:
        """Hand the credit of each ended source or group to its siblings, if any can be drawn."""
        has_ended = self.totals((~ended).astype(np.int64)) == 0
        for node in np.flatnonzero(has_ended & (credits.values != 0)).tolist():
            members = self.groups[self._parents[node]]
            if weights[members].any():
                values = np.array(credits.as_ints(), object)
                own = Credits(values[members])
                own.retire(weights[members], node - members.start)
                values[members] = own.values
                credits.values = values

    def _live(self, weights: Floats) -> Floats:
        """Return the weights, with 0 for each group of which no member has any."""
        live = weights.copy()
        for group in reversed(self.inner):
            live[group] *= live[self.groups[group]].any()
        return live
