"""What can be said of a run beforehand: its length, its learning rate, and whether it can work."""

import logging
from contextlib import suppress

import numpy as np

from stepfeed.errors import KeyedError, SettingError
from stepfeed.order.order import Order
from stepfeed.order.place import SAMPLES, Place
from stepfeed.order.steering import Curve, curve, is_on_tokens
from stepfeed.order.stretches import ENDLESS, Epochs
from stepfeed.order.windows import NotReadyError
from stepfeed.schedules._schedule import LengthNeededError, Schedule

MANY_EPOCHS = 4  # about where repeating data stops paying, for language models


def endless_source(order: Order, place: Place) -> str | None:
    """Return the name of a source that may be drawn and never ends, if there is one."""
    for number, stretch in enumerate(place.stretches):
        if order.may_be_drawn(number) and stretch.stop == ENDLESS:
            return order.names[number]
    return None


def find_end(order: Order, place: Place) -> Place | None:
    """Replay the sizes to the run's end. Returns None if it has none, or it cannot be known yet."""
    if order.recipe.steps is None:
        if endless_source(order, place) is not None:
            return None
        for number, source in enumerate(order.sources):
            window = source.spec.window
            if (
                order.may_be_drawn(number)
                and window
                and not window.count
                and not source.is_finished()
            ):
                return None
    with suppress(NotReadyError):
        return order.advance(place)
    return None


def learning_rate(order: Order, place: Place) -> Curve | None:
    """Build the recipe's `lr`, finding the run's length if the curve depends on it."""
    lr, steps, steering = order.recipe.lr, order.recipe.steps, order.steering
    if lr is None:
        return None
    on_tokens = is_on_tokens(lr)
    with suppress(LengthNeededError):
        return curve(("lr",), lr, None if on_tokens else steps)
    if steps is not None and steering.counts_tokens and (tokens := steering.total_size(0, steps)):
        return curve(("lr",), lr, tokens)
    if (end := find_end(order, place)) is None:
        raise KeyedError(
            ("lr",),
            "depends on the run's length, which cannot be known beforehand: give `steps`, or "
            "use a schedule that needs none, such as exp with a decay_rate",
        )
    return curve(("lr",), lr, max(end.tokens if on_tokens else end.step, 1))


def rate_at(lr: Curve | None, step: int, tokens: int) -> float | None:
    if not isinstance(lr, Schedule):
        return None if lr is None else float(lr)
    rate = lr(tokens if lr.unit == "tokens" else step)
    if not 0 <= rate < np.inf:
        raise SettingError(f"lr is {rate} at step {step:,}: it must stay finite and at least 0")
    return rate


def vet(order: Order, place: Place) -> None:
    """Refuse a run that cannot work from `place` on, and warn of what may be regretted."""
    check_step_sizes(order, place)
    _check_data_lasts(order, place)
    _warn_of_repeats(order, place)


def check_step_sizes(order: Order, place: Place) -> None:
    """Refuse samples that the next step, or the last, could not hold."""
    steering, steps = order.steering, order.recipe.steps
    size = steering.at(place.step, place.tokens)[1]
    if steps is not None and place.step < steps:
        size = min(size, steering.at(steps - 1, place.tokens)[1])
    for source in order.sources if steering.counts_tokens else ():
        source.check_fit("tokens_per_step", size)


def _check_data_lasts(order: Order, place: Place) -> None:
    """Refuse a run whose data ends before `steps`. Sizes are replayed only in a close case."""
    steering, steps = order.steering, order.recipe.steps
    if steps is None or endless_source(order, place) is not None:
        return
    assured = 0
    for number, stretch in enumerate(place.stretches):
        if not isinstance(stretch, Epochs):
            if order.may_be_drawn(number):
                return  # windows are found one at a time
        elif steering.fixed_weights[number] and (survey := stretch.pieces.survey):
            position, tokens, _ = place.given[number].tolist()
            if steering.counts_tokens:
                assured += max(stretch.stop // survey.pieces * survey.tokens - tokens, 0)
            else:
                assured += max(stretch.stop - position, 0)
    needed = steering.total_size(place.step, steps, enough=assured)
    if needed is None or needed > assured:
        order.advance(place)


def _warn_of_repeats(order: Order, place: Place) -> None:
    """Say which sources will be repeated many times, where arithmetic alone can tell."""
    steering, steps, by = order.steering, order.recipe.steps, order.recipe.blend.by
    surveys = [each.pieces.survey if isinstance(each, Epochs) else None for each in place.stretches]
    known = [survey for survey in surveys if survey is not None]
    if steps is None or by not in ("tokens", "samples") or len(known) < len(surveys):
        return
    if steering.scheduled or isinstance(steering.size, Schedule):
        return
    samples, tokens = np.array([(survey.pieces, survey.tokens) for survey in known], np.float64).T
    epochs = (
        steering.fixed_weights
        / steering.fixed_weights.max()
        / (tokens if by == "tokens" else samples)
    )
    epochs *= (
        steering.size
        * (steps - place.step)
        / (epochs @ (tokens if steering.counts_tokens else samples))
    )
    epochs += place.given[:, SAMPLES] / samples
    repeated = [
        f"{source.name!r} about {count:,.0f} times"
        for source, count in zip(order.sources, epochs.tolist(), strict=True)
        if count > MANY_EPOCHS and source.spec.epochs is None
    ]
    if repeated:
        more = f", and {len(repeated) - 5:,} more" if len(repeated) > 5 else ""
        logging.getLogger("stepfeed").warning(
            f"stepfeed: this run takes many epochs: source {', '.join(repeated[:5])}{more}"
        )
