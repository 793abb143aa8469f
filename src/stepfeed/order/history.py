"""A run's edits, kept in its state so that the steps before them can be found again.

A history is a row of periods. Each has the `state` that it began from, with the settings and
records of the period before; the sources that were `reset` there; and the `weights` that were set
within it, as pairs of a step and a mapping.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from stepfeed._limits import MAX_HISTORY_BYTES

History = tuple[str, ...]  # each period as JSON, which nobody can change under a cursor

_LONGEST_PERIOD = MAX_HISTORY_BYTES // 8  # so that the oldest can be dropped in parts


def periods_of(history: History) -> list[dict[str, Any]]:
    return [json.loads(period) for period in history]


def history_of(periods: Iterable[Mapping[str, Any]]) -> History:
    return tuple(json.dumps(period, sort_keys=True) for period in periods)


def with_period(history: History, state: dict[str, Any], reset: Iterable[str] = ()) -> History:
    history += history_of([{"state": state, "reset": sorted(reset), "weights": []}])
    while len(history) > 1 and sum(map(len, history)) > MAX_HISTORY_BYTES:
        history = history[1:]
    return history


def with_weights(
    history: History, step: int, weights: Mapping[str, Any], state: Callable[[], dict[str, Any]]
) -> History:
    """Add weights that were set before `step`. `state` returns the state just before that."""
    if not history or len(json.dumps(json.loads(history[-1])["weights"])) > _LONGEST_PERIOD:
        history = with_period(history, state())
    period = json.loads(history[-1])
    by_step = dict(period["weights"])
    by_step[step] = by_step.get(step, {}) | dict(weights)
    return history[:-1] + history_of([period | {"weights": list(by_step.items())}])
