"""Refusing, before its first step, a run that would fail at a later one.

A built-in schedule over the steps only rises or falls between its turns, so a few steps stand for
all. Other schedules are checked as the run goes.
"""

import logging
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from stepfeed._limits import MAX_STEP_SAMPLES, too_many_samples
from stepfeed._types import Floats
from stepfeed.order.cursor import SAMPLES, Cursor
from stepfeed.order.order import Order
from stepfeed.order.samplers.base import ENDLESS, NotReadyError
from stepfeed.order.steering import Curve, as_count
from stepfeed.schedules._schedule import Schedule

MANY_EPOCHS = 4  # about where repeating data stops paying, for language models

log = logging.getLogger("stepfeed")


def validate(order: Order, cursor: Cursor) -> None:
    """Refuse a run that cannot work from `cursor` on, and warn of likely mistakes."""
    if order.is_over(cursor):
        return
    check_step_sizes(order, cursor)
    _check_data_lasts(order, cursor)
    _warn_of_repeats(order, cursor)
    for sampler in cursor.samplers:
        if not sampler.source.dataset.knows_targets:  # the others were checked when they opened
            sampler.source.check_cuts()
        for warning in sampler.warnings(resumed=False):
            log.warning(f"stepfeed: source {sampler.source.name!r} {warning}")


def check_step_sizes(order: Order, cursor: Cursor) -> None:
    """Refuse a step that could hold nothing, or not every sample that may be drawn for it."""
    steering = order.steering
    first_weights, first_size, _ = steering.at(cursor.step, cursor.tokens)
    for number, source in enumerate(order.sources):
        weight = steering.scheduled.get(number, steering.fixed_weights[number])
        least = first_size if first_weights[number] else ENDLESS
        if _is_predictable(steering.size) and _is_predictable(weight):
            steps = _critical_steps(order, cursor, [steering.size, weight])
            steps = steps[_at(weight, steps) > 0]
            if len(sizes := _at(steering.size, steps)):
                least = as_count(steering.size_key, sizes.min(), int(steps[sizes.argmin()]))
        if steering.counts_tokens:
            source.check_fit("tokens_per_step", least)
    _check_largest_step(order, cursor)


def _check_largest_step(order: Order, cursor: Cursor) -> None:
    """Refuse a step size that endless sources would fill past the limit. `Mixer` finds the rest."""
    steering = order.steering
    drawn = [each for number, each in enumerate(cursor.samplers) if order.may_be_drawn(number)]
    if _is_predictable(steering.size) and all(sampler.stop == ENDLESS for sampler in drawn):
        size = _at(steering.size, _critical_steps(order, cursor, [steering.size])).max()
        longest = max(sampler.source.longest or ENDLESS for sampler in drawn)
        if size // (longest if steering.counts_tokens else 1) > MAX_STEP_SAMPLES:
            raise too_many_samples(int(min(size, ENDLESS)), steering.counts_tokens)


def _check_data_lasts(order: Order, cursor: Cursor) -> None:
    """Refuse a run whose data ends before `steps`. Sizes are replayed only in a close case."""
    steering = order.steering
    curves = [steering.size, *steering.scheduled.values()]
    if order.recipe.steps is None or not all(map(_is_predictable, curves)):
        return
    steps = doubtful = _critical_steps(order, cursor, curves)
    sizes = np.floor(_at(steering.size, steps) + 1e-9)
    most_needed = sizes[0] + np.maximum(sizes[:-1], sizes[1:]) @ np.diff(steps)
    assured = 0.0
    for number, sampler in enumerate(cursor.samplers):
        weight = steering.scheduled.get(number, steering.fixed_weights[number])
        position, tokens, _ = cursor.given[number].tolist()
        supply = sampler.supply(position, tokens, steering.counts_tokens)
        if supply >= most_needed:
            doubtful = doubtful[_at(weight, doubtful) == 0]
        elif _at(weight, steps).all():
            assured += supply
        if assured >= most_needed or not len(doubtful):
            return
    with suppress(NotReadyError):
        order.advance(cursor, int(doubtful[-1]) + 1)


def _is_predictable(curve: Curve) -> bool:
    return not isinstance(curve, Schedule) or (curve.unit == "steps" and curve.turns is not None)


def _critical_steps(order: Order, cursor: Cursor, curves: Iterable[Curve]) -> Floats:
    """Return the steps left that are the first, the last, or at or beside a turn."""
    turns = [turn for each in curves if isinstance(each, Schedule) for turn in each.turns or ()]
    last = max(turns, default=0) + 1 if order.recipe.steps is None else order.recipe.steps - 1
    steps = {cursor.step, last, *(turn + side for turn in turns for side in (-1, 0, 1))}
    return np.array(
        sorted(s for s in steps if cursor.step <= s <= max(last, cursor.step)), np.float64
    )


def _at(curve: Curve, steps: Floats) -> Floats:
    return curve.curve(steps) if isinstance(curve, Schedule) else np.full(len(steps), float(curve))


def _warn_of_repeats(order: Order, cursor: Cursor) -> None:
    """Say which sources will be repeated many times, where arithmetic alone can tell."""
    steering, steps, by = order.steering, order.recipe.steps, order.recipe.blend.by
    known = [epoch for sampler in cursor.samplers if (epoch := sampler.epoch)]
    if steps is None or by not in ("tokens", "samples") or len(known) < len(order.sources):
        return
    if steering.scheduled or isinstance(steering.size, Schedule):
        return
    samples, tokens = np.array([(survey.pieces, survey.tokens) for survey in known], np.float64).T
    measures = tokens if by == "tokens" else samples
    paces = steering.fixed_weights / steering.fixed_weights.max() / measures  # in epochs
    left = float(steering.size) * (steps - cursor.step)
    epochs = paces * left / (paces @ (tokens if steering.counts_tokens else samples))
    epochs += cursor.given[:, SAMPLES] / samples
    repeated = [
        f"{source.name!r} about {count:,.0f} times"
        for source, count in zip(order.sources, epochs.tolist(), strict=True)
        if count > MANY_EPOCHS and source.spec.epochs is None
    ]
    if repeated:
        more = f", and {len(repeated) - 5:,} more" if len(repeated) > 5 else ""
        log.warning(f"stepfeed: this run takes many epochs: source {', '.join(repeated[:5])}{more}")
