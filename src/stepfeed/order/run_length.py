"""What can be said of a run beforehand: its length, and its learning rate."""

from contextlib import suppress

import numpy as np

from stepfeed.errors import KeyedError, SettingError
from stepfeed.order.cursor import Cursor
from stepfeed.order.order import Order
from stepfeed.order.samplers.base import ENDLESS, NotReadyError
from stepfeed.order.steering import Curve, curve
from stepfeed.recipe.length import length_for
from stepfeed.recipe.values import is_on_tokens
from stepfeed.schedules._schedule import LengthNeededError, Schedule


def has_endless_source(cursor: Cursor) -> bool:
    """Return whether some source may be drawn, and never ends."""
    stops = enumerate(sampler.stop for sampler in cursor.samplers)
    return any(cursor.steering.may_be_drawn(number) and stop == ENDLESS for number, stop in stops)


def find_end(order: Order, cursor: Cursor) -> Cursor | None:
    """Replay a run without `steps` to its end. None if it has none, or it cannot be known yet."""
    for number, sampler in enumerate(() if order.recipe.tokens else cursor.samplers):
        if cursor.steering.may_be_drawn(number) and not sampler.has_known_end():
            return None
    with suppress(NotReadyError):
        return order.advance(cursor)
    return None


def learning_rate(order: Order, cursor: Cursor) -> Curve | None:
    """Build the recipe's `lr`, finding the run's length if the curve depends on it."""
    lr, steps = order.recipe.lr, order.recipe.steps
    if lr is None:
        return None
    on_tokens = is_on_tokens(lr)
    with suppress(LengthNeededError):
        return curve(("lr",), lr, length_for(order.recipe, lr))
    if steps is not None or (end := find_end(order, cursor)) is None:
        raise KeyedError(
            ("lr",),
            "depends on the run's length, which cannot be known beforehand: give `steps`, or "
            "`tokens` and `unit: tokens`, or use a schedule that needs none, such as exp with a "
            "decay_rate",
        )
    return curve(("lr",), lr, max(end.tokens if on_tokens else end.step, 1))


def rate_at(lr: Curve | None, step: int, tokens: int) -> float | None:
    if not isinstance(lr, Schedule):
        return None if lr is None else float(lr)
    rate = lr(tokens if lr.unit == "tokens" else step)
    if not 0 <= rate < np.inf:
        raise SettingError(f"lr is {rate} at step {step:,}: it must stay finite and at least 0")
    return rate
