"""Schedules that steer the order. They give the same bits on every machine."""

from collections.abc import Mapping
from decimal import Context, Decimal, localcontext
from functools import partial

import numpy as np

from stepfeed._types import Floats
from stepfeed.errors import KeyedError
from stepfeed.schedules._schedule import (
    Schedule,
    as_schedule,
    as_step,
    describe,
    flag,
    number,
    positive,
    whole,
)


def piecewise(points: Mapping[int, float], *, interpolate: bool = False) -> Schedule:
    """Each value from its step on: held until the next, or joined to it by a straight line.

    >>> piecewise({0: 4, 10: 8})([0, 9, 10, 99])
    array([4., 4., 8., 8.])
    >>> piecewise({0: 4, 10: 8}, interpolate=True)([0, 5, 10, 99])
    array([4., 6., 8., 8.])
    """
    if not isinstance(points, Mapping) or not points:
        raise KeyedError(("points",), "must map steps to values, such as {0: 0.2, 1500: 0.6}")
    table = {as_step(step, "points"): number("points", value) for step, value in points.items()}
    if len(table) < len(points):
        raise KeyedError(("points",), "names a step twice: remove one")
    table = dict(sorted(table.items()))
    knots, values = np.array(list(table), np.float64), np.array(list(table.values()))
    slopes = np.zeros_like(values)
    if flag("interpolate", interpolate):
        slopes[:-1] = np.diff(values) / np.diff(knots)
    description = describe("piecewise", points=table, interpolate=interpolate)
    return Schedule(partial(_piecewise, knots, values, slopes), description, turns=tuple(table))


def growing_window(
    minimum: int, *, growth: float = 0.4, exponent: float = 0.65, scale: float | None = None
) -> Schedule:
    """KataGo's window, as a function of the n episodes or samples so far.

    With m the minimum and s the scale (m unless given), it holds
    m + growth * ((n - m + s)^exponent - s^exponent) / (exponent * s^(exponent - 1)) of them.

    >>> growing_window(250_000)([0, 1_000_000, 10_000_000])
    array([ 250000.,  474967., 1788252.])
    """
    settings = {
        "minimum": whole("minimum", minimum, 1),
        "growth": number("growth", growth),
        "exponent": positive("exponent", exponent, 1),
        "scale": positive("scale", minimum if scale is None else scale),
    }
    window = partial(_growing_window, [Decimal(str(value)) for value in settings.values()])
    return Schedule(as_schedule(window).curve, describe("growing_window", **settings))


def _piecewise(knots: Floats, values: Floats, slopes: Floats, steps: Floats) -> Floats:
    steps = np.maximum(steps, knots[0])
    piece = np.searchsorted(knots, steps, side="right") - 1
    found: Floats = values[piece] + slopes[piece] * (steps - knots[piece])
    return found


def _growing_window(settings: list[Decimal], episodes: int) -> int:
    minimum, growth, exponent, scale = settings
    with localcontext(Context(prec=28)):  # unlike the platform's pow, the same everywhere
        stretch = (max(episodes - minimum, Decimal(0)) + scale) / scale
        return int(round(minimum + growth * scale * (stretch**exponent - 1) / exponent, 9))
