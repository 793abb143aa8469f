"""What every schedule is, and the checks that they share."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from stepfeed._counts import advice_for, expand
from stepfeed._types import Floats
from stepfeed.errors import KeyedError


@dataclass(frozen=True, eq=False, repr=False)
class Schedule:
    """A curve that gives a float for a step, and an array for an array of steps."""

    curve: Callable[[Floats], Floats]
    description: str
    unit: str = "steps"
    start_lr: float | None = None
    stop_lr: float | None = None
    turns: tuple[int, ...] | None = None  # between two of these it only rises or falls

    @overload
    def __call__(self, step: float) -> float: ...
    @overload
    def __call__(self, step: ArrayLike) -> Floats: ...
    def __call__(self, step: ArrayLike) -> float | Floats:
        values = self.curve(np.asarray(step, np.float64))
        return values if np.ndim(step) else float(values)

    def __repr__(self) -> str:
        return self.description if self.unit == "steps" else f"on_tokens({self.description})"


class LengthNeededError(KeyedError):
    """The schedule depends on the run's length, which was not given."""


def on_tokens(schedule: Callable[[int], float]) -> Schedule:
    """Make a recipe call `schedule` with the tokens seen before a step, not with its index.

    >>> on_tokens(lambda tokens: tokens / 1e9)(5e8)
    0.5
    """
    return replace(as_schedule(schedule), unit="tokens")


def as_schedule(function: Callable[[int], float]) -> Schedule:
    """Let a function of one whole step take arrays too."""
    if isinstance(function, Schedule):
        return function
    name = getattr(function, "__name__", type(function).__name__)
    return Schedule(partial(_call_each, function), f"function {name}")


def _call_each(function: Callable[[int], float], steps: Floats) -> Floats:
    return np.array([function(int(step)) for step in steps.flat], np.float64).reshape(steps.shape)


def describe(kind: str, **settings: object) -> str:
    given = (f"{key}={value!r}" for key, value in settings.items() if value is not None)
    return f"{kind}({', '.join(given)})"


def number(key: str, value: Any, low: float = 0, high: float = math.inf) -> float:
    """Return `value` as a float, if it is a finite number in [low, high]."""
    value = expand(value)
    if isinstance(value, Real) and not isinstance(value, bool):
        checked = float(value)
        if low <= checked <= high and math.isfinite(checked):
            return checked
    bounds = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
    raise KeyedError((key,), f"must be a number {bounds}, not {value!r}{advice_for(value)}")


def positive(key: str, value: Any, high: float = math.inf) -> float:
    if isinstance(value := expand(value), Real) and value <= 0:
        raise KeyedError((key,), f"must be above 0, not {value!r}")
    return number(key, value, 0, high)


def whole(key: str, value: Any, low: int = 0) -> int:
    if not number(key, value, low).is_integer():
        raise KeyedError((key,), f"must be a whole number, not {value!r}")
    return int(expand(value))


def as_step(key: Any, *where: str) -> int:
    """Return a mapping's key as a step. JSON has only text for keys."""
    step = expand(key)
    try:
        return whole("", float(step) if isinstance(step, str) else step)
    except ValueError:
        raise KeyedError(where, f"{key!r} is not a step: use whole numbers from 0") from None


def flag(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise KeyedError((key,), f"must be true or false, not {value!r}")
    return value
