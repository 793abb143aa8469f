"""Beam search and hill climbing, to cut a sorted list into padded micro-batches of like cost.

Items come widest first, and a micro-batch is a run of them: any other plan can be rearranged into
runs without a micro-batch growing. Under a limit on its cost, a run is best made as long as it
can be. So a plan is one cost limit for each slot, and those are what is searched for.
"""

from typing import NamedTuple

import numpy as np

from stepfeed._jit import kernel, kernel_helper
from stepfeed._types import Floats, Ints

_BEAM = 6  # partial plans kept after each slot
_LIMITS = 12  # tried for the next slot of each
_PRECISION = 1e-4  # of a cost limit


class Rows(NamedTuple):
    """The items as padded rows. An item has several when it is a group."""

    costs: Floats  # of one row of each item
    most: Ints  # how many rows as wide as each item fit in a micro-batch
    before: Ints  # the rows before each item, and then in all
    item_at: Ints  # the item that each row belongs to, and then the number of items
    work: Floats  # the cost of the rows before each item, and then of all


@kernel
def beam_search(rows: Rows, reach: Ints, slots: int, ranks: int, reserve: int) -> Floats:
    """Return a cost limit for each slot, with a small sum, under which the runs hold all items.

    Partial plans are binned by how far they get, and the least wasteful of each bin
    goes on: those that get further have wasted more, but leave the later slots more freedom.
    A slot leaves `reserve` items for each later one.
    """
    items = len(reach)
    needed = np.empty(slots + 1, np.int64)  # the items that must be placed before each slot
    start = needed[slots] = items
    for slot in range(slots - 1, -1, -1):
        for _ in range(ranks):
            stop = start
            while start > 0 and reach[start - 1] >= stop:
                start -= 1
        needed[slot] = start

    states = (slots + 1) * _BEAM
    stops, parents = np.empty(states, np.int64), np.empty(states, np.int64)
    times, limits = np.empty(states, np.float64), np.empty(states, np.float64)
    for state in range(states):
        stops[state], times[state] = 0, np.inf
    times[0], furthest, finished = 0.0, needed[0], slots * _BEAM
    for slot in range(slots):
        runs_left, need = ranks + (slots - slot - 1) * reserve, needed[slot + 1]
        furthest, _top = _walk(rows, furthest, np.inf, ranks, runs_left)
        for state in range(slot * _BEAM, (slot + 1) * _BEAM):
            if times[state] == np.inf:
                continue
            too_low = max(rows.work[need] - rows.work[stops[state]], 0.0) / ranks
            limit, enough, step = np.inf, np.inf, 0.0
            for attempt in range(3 * _LIMITS):
                stop, top = _walk(rows, stops[state], limit, ranks, runs_left)
                if stop < need or top > limit * (1 + 1e-9):
                    too_low = limit
                else:
                    enough, time = top, times[state] + top
                    new = (slot + 1) * _BEAM + (stop - need) * _BEAM // (furthest - need + 1)
                    if time - times[new] < (rows.work[stop] - rows.work[stops[new]]) / ranks:
                        stops[new], times[new], limits[new], parents[new] = stop, time, top, state
                if attempt == 0:
                    step = (enough - too_low) / _LIMITS
                limit = (too_low + enough) / 2
                if slot < slots - 1:
                    limit = max(limit, enough - step)
                else:  # only the lowest limit matters, and only if it makes the best plan
                    limit = min(limit, (times[finished] - times[state]) * (1 - _PRECISION))
                if limit <= too_low * (1 + _PRECISION):
                    break

    best = np.empty(slots, np.float64)
    for slot in range(slots - 1, -1, -1):
        best[slot], finished = limits[finished], parents[finished]
    return best


@kernel
def cut(rows: Rows, limits: Floats, ranks: int, reserve: int) -> Ints:
    """Return the edges of the runs: `ranks` of them under each cost limit."""
    runs = len(limits) * ranks
    cuts = np.empty(runs + 1, np.int64)
    cuts[0] = 0
    for run in range(runs):
        slot, rank = divmod(run, ranks)
        runs_left = ranks - rank + (len(limits) - slot - 1) * reserve
        cuts[run + 1], _ = _walk(rows, cuts[run], limits[slot], 1, runs_left)
    return cuts


@kernel
def hill_climb(rows: Rows, cuts: Ints, limits: Floats, ranks: int, draws: Floats) -> None:
    """Lower the first slots' cost limits by interleaving their runs, and change `cuts` to suit.

    Two wide rows may fill one slot's limit well and another's badly. Each run goes to the slot
    that it fills best, while a hill climb, driven by `draws` from [0, 1), shifts the limits.
    """
    slots, end = len(limits), cuts[len(cuts) - 1]
    trial_cuts, free = np.empty(len(cuts), np.int64), np.empty(slots, np.int64)
    trial, tops = np.empty(slots, np.float64), np.empty(slots, np.float64)
    best_time, best_score = 0.0, np.inf
    for slot in range(slots):
        best_time += limits[slot]
    for draw in range(0, len(draws), 4):
        for slot in range(slots):
            trial[slot], tops[slot], free[slot] = limits[slot], 0.0, ranks
        if draw:
            giver, taker = int(draws[draw] * slots), int(draws[draw + 1] * slots)
            shift = 2 * draws[draw + 2] - 1
            shift *= shift * shift * trial[giver] / 4  # mostly small, up to a quarter
            trial[giver] -= shift
            if taker != giver:  # never below 0, where a run would stop before the list starts
                trial[taker] = max(trial[taker] + shift - abs(shift) * draws[draw + 3] / 3, 0.0)

        start = cuts[0]
        for run in range(1, len(cuts)):
            chosen, chosen_stop, chosen_cost, fullest = 0, start, 0.0, -1.0
            for slot in range(slots):
                if free[slot] and start < end:
                    stop = _stop(rows, start, trial[slot], end - (len(cuts) - 1 - run))
                    cost = (rows.before[stop] - rows.before[start]) * rows.costs[start]
                    fill = cost / trial[slot] if cost <= trial[slot] * (1 + 1e-9) else 0.0
                    if fill > fullest:
                        chosen, chosen_stop, chosen_cost, fullest = slot, stop, cost, fill
            free[chosen] -= 1
            tops[chosen] = max(tops[chosen], chosen_cost)
            start = trial_cuts[run] = chosen_stop

        time = 0.0
        for slot in range(slots):
            time += tops[slot]
        score = time + 2 * (rows.work[end] - rows.work[start]) / ranks  # what is left counts twice
        if score < best_score:
            best_score = score
            for slot in range(slots):
                limits[slot] = tops[slot]
        if start == end and time < best_time:
            best_time = time
            for run in range(1, len(cuts)):
                cuts[run] = trial_cuts[run]


@kernel_helper
def _stop(rows: Rows, start: int, limit: float, last: int) -> int:
    """Return where the longest run from `start` stops: after one item or more, else by `last`."""
    count = int(min(limit * (1 + 1e-12) / rows.costs[start], rows.most[start]))
    stop: int = rows.item_at[min(rows.before[start] + count, len(rows.item_at) - 1)]
    return max(min(stop, last), start + 1)


@kernel_helper
def _walk(rows: Rows, start: int, limit: float, runs: int, runs_left: int) -> tuple[int, float]:
    """Make some runs, leaving an item for each of the rest. Return the stop and the top cost."""
    items, top = len(rows.costs), 0.0
    for run in range(runs):
        if start == items:
            break
        stop = _stop(rows, start, limit, items - (runs_left - run - 1))
        top = max(top, (rows.before[stop] - rows.before[start]) * rows.costs[start])
        start = stop
    return start, top
