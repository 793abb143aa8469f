"""Schedules: plain functions of a step, or of an array of steps. Steps count from 0.

Any Python function of the step can stand wherever one of these can.
"""

from stepfeed.schedules._blocks import from_dict
from stepfeed.schedules._curves import growing_window, piecewise
from stepfeed.schedules._rates import constant, cosine, exp, linear, prefactor, wsd
from stepfeed.schedules._schedule import on_tokens

__all__ = [
    "constant",
    "cosine",
    "exp",
    "from_dict",
    "growing_window",
    "linear",
    "on_tokens",
    "piecewise",
    "prefactor",
    "wsd",
]
