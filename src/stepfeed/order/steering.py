"""The recipe's weights and step size at each step, from their schedules."""

import math
from collections.abc import Mapping, Sequence
from decimal import Context, Decimal

import numpy as np

from stepfeed._types import Floats
from stepfeed.errors import KeyedError, SettingError
from stepfeed.order.measures import Measure
from stepfeed.recipe.model import Recipe
from stepfeed.recipe.values import Scheduled, is_on_tokens
from stepfeed.schedules._blocks import from_dict
from stepfeed.schedules._schedule import Schedule, as_schedule

Curve = Schedule | float


def curve(keys: tuple[str, ...], value: Scheduled, length: int | None = None) -> Curve:
    """Build the schedule that a recipe has under `keys`. A number stays a number."""
    if not isinstance(value, Mapping):
        return as_schedule(value) if callable(value) else value
    try:
        return from_dict(value, length)
    except KeyedError as error:
        raise type(error)(keys + error.keys, error.reason) from None


def count_at(what: str, schedule: Curve, moment: int) -> int:
    """Return a schedule's value as a count, rounded down."""
    if not isinstance(schedule, Schedule):
        return int(schedule)
    return as_count(what, float(schedule.curve(np.array([moment], np.float64))[0]), moment)


def as_count(what: str, value: float, moment: int) -> int:
    if not 1 <= value + 1e-9 < math.inf:
        raise SettingError(f"{what} is {value} at {moment:,}: its schedule must stay at 1 or more")
    return min(int(value + 1e-9), 2**62)  # 5.999999999999999 on a ramp means 6


class Steering:
    def __init__(self, recipe: Recipe, names: Sequence[str], measures: Sequence[Measure]) -> None:
        def built(keys: tuple[str, ...], value: Scheduled) -> Curve:
            return curve(keys, value, None if is_on_tokens(value) else recipe.steps)

        self.counts_tokens = recipe.tokens_per_step is not None
        self.size_key = "tokens_per_step" if self.counts_tokens else "samples_per_step"
        self.size = built((self.size_key,), getattr(recipe, self.size_key))
        self._names = names
        self._factors = _temperature_factors(recipe.blend.temperature, names, measures)
        weights = [
            built(("sources", name, "weight"), recipe.sources[name].weight) for name in names
        ]
        self.scheduled = {i: each for i, each in enumerate(weights) if isinstance(each, Schedule)}
        self.fixed_weights: Floats = self._factors * [
            0 if isinstance(each, Schedule) else each for each in weights
        ]
        self._schedules = [each for each in (*weights, self.size) if isinstance(each, Schedule)]

    def at(self, step: int, tokens: int, most: int = 1) -> tuple[Floats, int, int]:
        """Return a step's weights and size, and for how many steps, up to `most`, they hold."""
        if not self._schedules:
            return self.fixed_weights, int(self.size), most  # type: ignore[arg-type]
        if any(each.unit == "tokens" for each in self._schedules):
            most = 1
        # Always on arrays, since NumPy may round a lone number otherwise.
        moments = {
            "steps": np.arange(step, step + most, dtype=np.float64),
            "tokens": np.array([float(tokens)]),
        }
        values = {}
        for schedule in self._schedules:
            ahead = schedule.curve(moments[schedule.unit][:most])
            values[schedule] = float(ahead[0])
            if most > 1 and (changes := ahead != ahead[0]).any():
                most = int(changes.argmax())

        weights = self.fixed_weights.copy()
        for source, schedule in self.scheduled.items():
            if not 0 <= values[schedule] < math.inf:
                raise SettingError(
                    f"source {self._names[source]!r} has weight {values[schedule]} at step "
                    f"{step:,}: its schedule must stay finite and at least 0"
                )
            weights[source] = values[schedule] * self._factors[source]
        size = values[self.size] if isinstance(self.size, Schedule) else self.size
        return weights, as_count(self.size_key, size, step), most


def _temperature_factors(
    temperature: float | None, names: Sequence[str], measures: Sequence[Measure]
) -> Floats:
    if temperature is None:
        return np.ones(len(names))
    totals = []
    for name, measure in zip(names, measures, strict=True):
        if (total := measure.total()) is None:
            raise KeyedError(
                ("blend", "temperature"),
                f"needs each source's size, and {name!r} may grow: give plain weights",
            )
        totals.append(Decimal(total))
    context = Context(prec=28)  # unlike the platform's pow, the same everywhere
    exponent, largest = context.divide(1, Decimal(temperature)), max(totals)
    powers = (context.power(context.divide(total, largest), exponent) for total in totals)
    return np.array([max(float(power), 1e-100) for power in powers])  # a small source stays live
