"""A step's sample ids -> this rank's batches."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from stepfeed._types import Ints
from stepfeed.batching.layout import Layout
from stepfeed.batching.micro_batch import MicroBatch
from stepfeed.batching.plan import Plan, plan_step
from stepfeed.batching.weights import loss_weights
from stepfeed.errors import SettingError
from stepfeed.feed.reader import Collate, Reader, collates_by_source
from stepfeed.feed.step import Batch, Step
from stepfeed.indexing.cache import digest
from stepfeed.order import state
from stepfeed.order.order import Order
from stepfeed.order.outlook import learning_rate, rate_at
from stepfeed.order.place import Cut, Place
from stepfeed.order.progress import source_metrics, windows_of


@dataclass
class Planned:
    """A step that has been laid out, and the way to its data."""

    cut: Cut
    plan: Plan
    micro_batches: list[MicroBatch]
    data: Callable[[], list[Any]] = list


def _length_limit(layout: Layout) -> tuple[str, int]:
    """Return the longest sample that a layout holds, and the setting to blame for it."""
    if layout.widths:
        return "the largest of widths", layout.longest
    rounded = layout.longest < layout.max_tokens
    return "max_tokens (rounded down by round_to)" if rounded else "max_tokens", layout.longest


def check_layout(order: Order, layout: Layout) -> None:
    """Refuse a layout that is known to be too small for some sample."""
    if not isinstance(layout, Layout):
        raise SettingError(f"layout must be a Layout, such as Layout(8192), not {layout!r}")
    for source in order.sources:
        source.check_fit(*_length_limit(layout))


def reader_of(order: Order, collate: Collate | Mapping[str, Collate | None] | None) -> Reader:
    first, *others = collates_by_source(order.names, collate)
    if order.recipe.blend.per == "sample" and any(other != first for other in others):
        raise SettingError(
            "the sources have different collates, but would share micro-batches: give them one, "
            'or take each step from one source with Blend(per="step")'
        )
    stores = [source.store for source in order.sources]
    sizes = [None if each.sizes.are_the_stores else each.sizes for each in order.sources]
    return Reader(order.names, stores, collate, order.recipe.seed, sizes)


def lay_out(order: Order, cut: Cut, layout: Layout, dp_size: int) -> Plan:
    """Plan a cut of one step."""
    sizes = cut.samples.sizes
    if sizes.max() > layout.longest:  # only a growing store's rows can come unannounced
        source, row, start, stop, _ = cut.samples.table[sizes.argmax()].tolist()
        raise order.sources[source].too_long(row, stop - start, *_length_limit(layout))
    return plan_step(sizes, layout, dp_size)


class StepMaker:
    """Makes one rank's steps, from `place` on."""

    def __init__(self, order: Order, place: Place, layout: Layout, rank: int, size: int) -> None:
        self._order = order
        self._layout = layout
        self._rank = rank
        self._size = size
        self._lr = learning_rate(order, place)
        self._identity = digest(state.save(order, place), repr(layout), size)
        self._unseen = {n for n, source in enumerate(order.sources) if source.targets.needs_a_look}

    def plan(self, cut: Cut) -> Planned:
        plan = lay_out(self._order, cut, self._layout, self._size)
        return Planned(cut, plan, plan[self._rank])

    def finish(self, planned: Planned) -> Step:
        order, cut, data = self._order, planned.cut, planned.data()
        recipe, samples = order.recipe, cut.samples
        targets = self._targets(planned)
        weights = loss_weights(targets, recipe.loss_per)
        scale = float(weights[0]) if recipe.loss_per == "token" else None
        batches = [
            Batch(
                data=each,
                samples=samples[micro.indices],
                weights=weights[micro.indices],
                scale=0.0 if micro.filler else scale,
                filler=micro.filler,
                last=micro.last,
            )
            for micro, each in zip(planned.micro_batches, data, strict=True)
        ]
        lr, total = rate_at(self._lr, cut.before.step, cut.before.tokens), int(targets.sum())
        return Step(
            index=cut.before.step,
            lr=lr,
            tokens=cut.after.tokens - cut.before.tokens,
            targets=total,
            samples=samples,
            batches=batches,
            source=samples[0].source if recipe.blend.per == "step" else None,
            dp_rank=self._rank,
            dp_size=self._size,
            _identity=self._identity,
            _windows=partial(windows_of, cut),
            _metrics=partial(_metrics, cut, planned.plan, lr, total),
            _state=partial(state.save, order, cut.after),
        )

    def _targets(self, planned: Planned) -> Ints:
        samples = planned.cut.samples
        if self._unseen:  # where one sample has to be looked at, let it be one of this rank's
            own = samples[np.concatenate([micro.members for micro in planned.micro_batches])]
            self._order.targets(own[np.unique(own.sources, return_index=True)[1]])
            self._unseen.difference_update(samples.sources.tolist())
        return self._order.targets(samples)


def _metrics(cut: Cut, plan: Plan, lr: float | None, targets: int) -> dict[str, float]:
    rate = {} if lr is None else {"lr": lr}
    return {**rate, "targets": targets, **plan.metrics, **source_metrics(cut)}
