"""A step's samples, laid out in micro-batches on ranks."""

import operator
from collections.abc import Iterator, Mapping, Sequence, Sized
from functools import cached_property
from typing import Any

import numpy as np

from stepfeed._limits import checked_ranks
from stepfeed._types import Floats, Ints
from stepfeed.batching.assign import Assignment, assign, slots_bound
from stepfeed.batching.checks import (
    check_count,
    number_groups,
    unwrapped,
    whole_number,
    whole_numbers,
)
from stepfeed.batching.extras import NO_EXTRAS, Extras, checked_extras, extra_metrics
from stepfeed.batching.layout import Layout, aligned, cost_of, most_rows, width_for
from stepfeed.batching.micro_batch import MicroBatch
from stepfeed.batching.rank_order import rank_order
from stepfeed.batching.weights import loss_weights
from stepfeed.errors import DataError, SettingError


class Plan:
    """`plan[rank]` is that rank's list of micro-batches. Every rank has `slots` of them.

    `indices` are the samples that the plan covers, in ascending order. `lengths`, `targets`,
    `weights` and each of `extra_sizes` have a value for each of them.
    """

    def __init__(
        self,
        layout: Layout,
        dp_size: int,
        indices: Ints,
        lengths: Ints,
        targets: Ints,
        weights: Floats,
        assignment: Assignment,
        extras: Extras = NO_EXTRAS,
    ) -> None:
        """Use `plan_step` or `plan_updates`."""
        self.layout = layout
        self.dp_size = dp_size
        self.slots = assignment.slots
        self.indices = indices
        self.lengths = lengths
        self.targets = targets
        self.weights = weights
        self._extras = extras
        self._order, self._edges, self._bin_sizes = rank_order(
            assignment.bins, aligned(layout, lengths), layout.packed, dp_size, self.slots
        )

    @property
    def extra_sizes(self) -> dict[str, Ints]:
        return dict(self._extras.sizes)

    def __len__(self) -> int:
        return self.dp_size

    def __iter__(self) -> Iterator[list[MicroBatch]]:
        return iter(self._micro_batches(0, self.dp_size))

    def __repr__(self) -> str:
        return f"Plan(samples={len(self.lengths)}, dp_size={self.dp_size}, slots={self.slots})"

    def __getitem__(self, rank: int) -> list[MicroBatch]:
        if not hasattr(rank, "__index__") or not 0 <= operator.index(rank) < self.dp_size:
            raise RankError(f"this plan has ranks 0 to {self.dp_size - 1}, not {rank!r}")
        return self._micro_batches(int(rank), int(rank) + 1)[0]

    def _micro_batches(self, first_rank: int, stop_rank: int) -> list[list[MicroBatch]]:
        """Make these ranks' micro-batches anew, so that changing one changes nothing else."""
        slots, layout = self.slots, self.layout
        if slots == 0:
            return [[] for _ in range(first_rank, stop_rank)]
        first, stop = first_rank * slots, stop_rank * slots
        edges = self._edges[first : stop + 1]
        chosen = self._order[edges[0] : edges[-1]]
        indices, weights, lengths = self.indices[chosen], self.weights[chosen], self.lengths[chosen]
        all_rows, widths = self._shapes(first, stop)
        ends = (edges[1:] - edges[0]).tolist()
        made, start = [], 0
        for end, rows, width in zip(ends, all_rows.tolist(), widths.tolist(), strict=True):
            micro = MicroBatch()  # filled in here: a call to `__init__` would take twice as long
            micro.indices = micro.members = indices[start:end]
            micro.weights, micro.lengths = weights[start:end], lengths[start:end]
            micro.rows, micro.width = rows, width
            micro.last, micro.layout = False, layout
            if start == end:
                micro.members = self.indices[self._filler]
                micro.lengths = self.lengths[self._filler]
            made.append(micro)
            start = end
        for micro in made[slots - 1 :: slots]:
            micro.last = True
        return [made[start : start + slots] for start in range(0, len(made), slots)]

    @cached_property
    def _filler(self) -> Ints:
        """The shortest sample with two tokens or more, as a shifted loss needs; or the longest."""
        lengths = self.lengths
        usable = np.flatnonzero(lengths >= min(2, lengths.max()))
        return np.array([usable[lengths[usable].argmin()]])

    def _shapes(self, first: int, stop: int) -> tuple[Ints, Ints]:
        """Return the rows and the width of these micro-batches."""
        layout, counts = self.layout, self._edges[first + 1 : stop + 1] - self._edges[first:stop]
        widths = self._widths(first, stop, counts)
        if layout.packed:
            return np.ones(len(widths), np.int64), widths
        return most_rows(layout, widths) if layout.widths else np.maximum(counts, 1), widths

    def _widths(self, first: int, stop: int, counts: Ints) -> Ints:
        sizes = self._bin_sizes[first:stop]
        if np.count_nonzero(counts) < len(counts):
            sizes = np.where(counts, sizes, aligned(self.layout, self.lengths[self._filler]))
        return width_for(self.layout, sizes)

    def _slots_bound(self) -> int:
        return slots_bound(self.lengths, self.layout, self.dp_size, self._extras)

    @cached_property
    def metrics(self) -> dict[str, float]:
        """Flat numbers for any logger. The docs define each."""
        layout, lengths, counts = self.layout, self.lengths, np.diff(self._edges)
        rows, widths = self._shapes(0, len(counts))
        if layout.packed:  # padding, and so a filler, costs what a sample of its length would
            numbers = np.arange(len(counts)).repeat(counts)
            own = cost_of(layout, aligned(layout, lengths[self._order]))
            costs = np.bincount(numbers, own, len(counts)) + cost_of(
                layout, widths - self._bin_sizes
            )
        else:
            costs = rows * cost_of(layout, widths)
        lock_step = float(costs.reshape(self.dp_size, self.slots).max(axis=0).sum())
        ideal = cost_of(layout, lengths)
        least = float(max(ideal.sum() / self.dp_size, ideal.max(initial=0)))
        tokens, padded_tokens = int(lengths.sum()), int((rows * widths).sum())
        return {
            "samples": len(lengths),
            "tokens": tokens,
            "padded_tokens": padded_tokens,
            "padding": 1 - tokens / padded_tokens if padded_tokens else 0.0,
            "slots": self.slots,
            "slots_bound": self._slots_bound(),
            "fillers": int((counts == 0).sum()),
            "balance": float(costs.sum()) / self.dp_size / lock_step if lock_step else 1.0,
            "lock_step_ratio": lock_step / least if least else 1.0,
            **extra_metrics(self._extras, layout, self._order, counts),
        }

    def restore(self, outputs: Sequence[Sequence[Any]]) -> list[Any]:
        """Return `outputs[rank][slot][row]` as one list, in the samples' original order.

        What fillers and padding rows put out is dropped.

        >>> lengths = [2, 9, 5]
        >>> plan = plan_step(lengths, Layout(10), dp_size=4)
        >>> plan.restore([[[lengths[i] for i in micro.indices] for micro in rank] for rank in plan])
        [2, 9, 5]
        """
        if _length("outputs", outputs) != self.dp_size:
            raise DataError(
                f"outputs has {len(outputs)} entries for {self.dp_size} ranks: "
                "pass outputs[rank][slot][row], gathered from every rank"
            )
        restored: list[Any] = [None] * len(self.lengths)
        for rank, of_rank in enumerate(outputs):
            if (given := _length(f"outputs[{rank}]", of_rank)) != self.slots:
                raise DataError(
                    f"outputs[{rank}] has {given} entries for {self.slots} micro-batches: "
                    "give one for each, even if only None for a filler"
                )
            for slot, (micro, output) in enumerate(zip(self[rank], of_rank, strict=True)):
                if micro.filler:
                    continue
                count, given = len(micro.indices), _length(f"outputs[{rank}][{slot}]", output)
                if given != count and not count < given == micro.rows:
                    raise DataError(
                        f"outputs[{rank}][{slot}] has {given} rows for {count} samples: "
                        "give one row a sample (put_back unpacks a packed output)"
                    )
                for row, position in enumerate(self.indices.searchsorted(micro.indices).tolist()):
                    restored[position] = output[row]
        return restored


def _length(name: str, value: Any) -> int:
    by_name = isinstance(value, Mapping) and not hasattr(value, "batch_size")  # not a TensorDict
    if isinstance(unwrapped(value), Sized) and not by_name:
        return len(value)
    raise DataError(
        f"{name} must be a list or an array, not a single {type(value).__name__}: "
        "pass outputs[rank][slot][row], with a row for each sample"
    )


class RankError(SettingError, IndexError):
    """A plan was asked for a rank that it does not have."""


def plan_step(
    lengths: Any,
    layout: Layout,
    dp_size: int = 1,
    *,
    targets: Any = None,
    loss_per: str = "token",
    groups: Any = None,
    extra_sizes: Mapping[str, Any] | None = None,
    buckets: Any = None,
) -> Plan:
    """Split one step's samples into micro-batches for `dp_size` ranks.

    The plan has the fewest slots that the planner can find, and then a small lock-step time.
    It depends on the arguments alone, so ranks that each compute it agree.

    Args:
        lengths: each sample's length, as a list, array or tensor.
        targets: each sample's number of loss terms, for the weights. The default is its length.
        loss_per: whether the weights give a mean over each "token" or each "sample".
        groups: a label for each sample. Samples with the same label share a micro-batch.
        extra_sizes: more sizes of each sample, by name, for the layout's `extra_limits` and as
            the counts of a loss's terms.
        buckets: a label for each sample. Two labels never share a micro-batch.

    >>> plan = plan_step([90, 90, 90, 10], Layout(100), dp_size=2)
    >>> [[micro.indices.tolist() for micro in plan[rank]] for rank in (0, 1)]
    [[[0], [3]], [[1], [2]]]
    """
    lengths, targets = checked_samples(lengths, targets, layout)
    dp_size = checked_ranks(whole_number("dp_size", dp_size), layout.count_multiple)
    weights = loss_weights(targets, loss_per)
    numbers = None if groups is None else number_groups(groups, len(lengths))
    extras = checked_extras(extra_sizes, buckets, len(lengths), layout)
    assignment, indices = assign(lengths, layout, dp_size, numbers, extras), np.arange(len(lengths))
    return Plan(layout, dp_size, indices, lengths, targets, weights, assignment, extras)


def checked_samples(lengths: Any, targets: Any, layout: Layout) -> tuple[Ints, Ints]:
    """Return lengths and targets as new arrays, once every sample is known to fit."""
    if not isinstance(layout, Layout):
        raise SettingError(f"layout must be a Layout, such as Layout(8192), not {layout!r}")
    lengths = whole_numbers("lengths", lengths)
    if len(lengths) and lengths.item(lengths.argmax()) > layout.longest:
        culprit = int(lengths.argmax())
        limit, fix = f"max_tokens {layout.max_tokens:,}", "raise max_tokens"
        if layout.widths:
            limit, fix = f"{layout.longest:,}, the largest of widths", "add a larger width"
        elif lengths[culprit] <= layout.max_tokens:
            limit += f" once rounded up to a multiple of round_to {layout.round_to:,}"
        raise DataError(
            f"sample {culprit} has {lengths[culprit]:,} tokens, over {limit}: "
            f"{fix}, or shorten the sample"
        )
    if targets is None:
        return lengths, lengths.copy()
    targets = whole_numbers("targets", targets)
    check_count("targets", len(targets), len(lengths))
    return lengths, targets
