"""Vector bin packing: first-fit, and local search by moves and swaps, under several limits.

`held[bin, 0]` has a bin's sum of each column, or its largest where the column is padded, and
`held[bin, 1]` its second largest. So a swap is weighed without going through the bin's items.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepfeed._jit import borrowing, kernel
from stepfeed._types import Floats, Ints
from stepfeed.batching.local_search import END, TOLERANCE, relink

COST, COUNT, TOKENS = range(3)  # columns. After the sides of the tokens come the extra sizes
# These are NumPy's, as Numba would compile a helper once more for each plain constant.
_AIMS: Any = np.arange(3, dtype=np.int64)
_EXCESS, _SLOWER, _TOTAL_TIME = _AIMS  # what a swap is to lessen
_NONE: Any = np.int64(END)
_ONLY: Any = np.int64(0)
_LEAST_GAIN = 1e-9


class Problem(NamedTuple):
    sizes: Floats  # [item, column], in whole numbers but for the cost. Row END is all 0
    buckets: Ints
    limits: Floats  # of each column
    padded: NDArray[np.bool_]
    sides: int  # columns that share the limit on tokens, each padded to its own longest
    quadratic_cost: float
    has_fixed_rows: bool


@partial(borrowing, inline=True)
def _weigh(problem: Problem, held: Floats, each: int, out: int, into: int) -> tuple[float, float]:
    """Return how far a bin is over its limits, and its time, with item `into` in place of `out`."""
    sizes, limits = problem.sizes, problem.limits
    count = held[each, 0, COUNT] - sizes[out, COUNT] + sizes[into, COUNT]
    excess = tokens = width = 0.0
    for column in range(COUNT, len(limits)):
        rest = held[each, 0, column]
        if problem.padded[column]:
            rest = held[each, 1, column] if sizes[out, column] == rest else rest
            size = max(rest, sizes[into, column])
            used = count * size
        else:
            used = size = rest - sizes[out, column] + sizes[into, column]
        if TOKENS <= column < TOKENS + problem.sides:
            used = tokens = tokens + used
            width += size
        if used > limits[column]:
            excess += (used - limits[column]) / limits[column]
    if not problem.padded[TOKENS]:
        return excess, held[each, 0, COST] - sizes[out, COST] + sizes[into, COST]
    if problem.has_fixed_rows and count:
        count = min(limits[TOKENS] // width, limits[COUNT])
    return excess, count * width * (1 + problem.quadratic_cost * width)


@borrowing
def _add(problem: Problem, held: Floats, each: int, item: int) -> None:
    for column in range(len(problem.limits)):
        size, before = problem.sizes[item, column], held[each, 0, column]
        held[each, 0, column] = max(before, size) if problem.padded[column] else before + size
        held[each, 1, column] = max(held[each, 1, column], min(before, size))


@kernel
def first_fit(problem: Problem, order: Ints, longest_time: float, patience: int) -> Ints:
    """Return a bin for each item. `order` has each bucket's items together.

    A bin takes every item left that fits, until it has passed over `patience` of them.
    """
    items, columns = len(order), len(problem.limits)
    bins, after = np.empty(items, np.int64), np.arange(1, items + 1)
    held = np.empty((1, 2, columns))
    buckets, head, number = problem.buckets, 0, 0
    while head < items:
        for column in range(columns):
            held[0, 0, column] = held[0, 1, column] = 0.0
        bucket, before, position, misses = buckets[order[head]], END, head, 0
        is_empty = True
        while position < items and misses < patience:
            item = order[position]
            if buckets[item] != bucket:
                break
            excess, time = _weigh(problem, held, _ONLY, _NONE, item)
            if is_empty or (excess == 0 and time <= longest_time):
                _add(problem, held, _ONLY, item)
                bins[item], is_empty = number, False
                if before == END:
                    head = after[position]
                else:
                    after[before] = after[position]
            else:
                before, misses = position, misses + 1
            position = after[position]
        number += 1
    return bins


class Packing(NamedTuple):
    """Bins, with their items as linked lists."""

    bins: Ints  # of each item
    first: Ints
    after: Ints
    held: Floats
    excess: Floats
    times: Floats


def packing_of(problem: Problem, bins: Ints, count: int) -> Packing:
    held = np.zeros((count, 2, len(problem.limits)))
    lists = np.full(count, END), np.empty_like(bins)
    _fill(problem, packing := Packing(bins.copy(), *lists, held, np.zeros(count), np.zeros(count)))
    return packing


@kernel
def _fill(problem: Problem, packing: Packing) -> None:
    for item in range(len(packing.bins) - 1, -1, -1):
        each = packing.bins[item]
        packing.after[item], packing.first[each] = packing.first[each], item
    for each in range(len(packing.first)):
        _recount(problem, packing, each)


@borrowing
def _recount(problem: Problem, packing: Packing, each: int) -> None:
    held, item = packing.held, packing.first[each]
    for column in range(len(problem.limits)):
        held[each, 0, column] = held[each, 1, column] = 0.0
    while item != END:
        _add(problem, held, each, item)
        item = packing.after[item]
    packing.excess[each], packing.times[each] = _weigh(problem, held, each, _NONE, _NONE)


@borrowing
def _move(problem: Problem, packing: Packing, item: int, target: int) -> None:
    source, packing.bins[item] = packing.bins[item], target
    relink(item, source, target, packing.first, packing.after)
    _recount(problem, packing, source)
    _recount(problem, packing, target)


@borrowing
def _swap(
    problem: Problem, packing: Packing, one: int, other: int, aim: int, own: float, theirs: float
) -> tuple[bool, int]:
    """Make a move or a swap out of bin `one` that helps. Return whether one did, and the work.

    `own` and `theirs` are the weights of the two bins' excess, or the times to stay under.
    """
    first, after, held = packing.first, packing.after, packing.held
    out, work = first[one], 1
    if one == other or out == END:
        return False, work
    if first[other] != END and problem.buckets[first[other]] != problem.buckets[out]:
        return False, work
    is_alone, best, taken = after[out] == END, -_LEAST_GAIN, _NONE
    while out != END:
        back = first[other]
        while back != END or not is_alone:  # no bin is emptied
            excess, time = _weigh(problem, held, one, out, back)
            change, work = np.inf, work + 1
            if excess < packing.excess[one] if aim == _EXCESS else (excess == 0 and time < own):
                their_excess, their_time = _weigh(problem, held, other, back, out)
                if aim == _EXCESS:
                    change = own * (excess - packing.excess[one])
                    change += theirs * (their_excess - packing.excess[other])
                elif their_excess == 0 and aim == _SLOWER:
                    change = max(time - own, their_time - theirs) / own
                elif their_excess == 0:
                    change = (time - own + their_time - theirs) / (own + theirs)
            if change < best:
                best, taken = change, back
            if back == END:
                break
            back = after[back]
        if best < -_LEAST_GAIN:
            _move(problem, packing, out, other)
            if taken != END:
                _move(problem, packing, taken, one)
            return True, work
        out = after[out]
    return False, work


@kernel
def dissolve(problem: Problem, packing: Packing, victim: int, others: Ints, effort: int) -> int:
    """Put a bin's items into `others`, and swap until none is over a limit. Return the effort left.

    It has failed if any excess remains. A bin that no swap helps counts for more from then on,
    which pushes its excess to where there may be room.
    """
    while packing.first[victim] != END:
        item, least, target = packing.first[victim], np.inf, others[0]
        for each in others:
            added = _weigh(problem, packing.held, each, _NONE, item)[0] - packing.excess[each]
            least, target = (added, each) if added < least else (least, target)
        _move(problem, packing, item, target)
        effort -= len(others)
    excess, weights, turn, is_over = packing.excess, np.ones(len(others)), 0, True
    while is_over and effort > 0:
        is_over, effort = False, effort - len(others)
        for at in range(len(others)):
            one, misses = others[at], 0
            while excess[one] and misses < len(others) and effort > 0:
                turn = (turn + 1) % len(others)
                is_over = True
                helped, work = _swap(
                    problem,
                    packing,
                    one,
                    others[turn],
                    _EXCESS,
                    weights[at],
                    weights[turn],
                )
                misses, effort = 0 if helped else misses + 1, effort - work
            if excess[one]:
                weights[at] = min(2 * weights[at], 1e6)
    return effort


@kernel
def balance(problem: Problem, packing: Packing, ranks: int, reach: int, effort: int) -> int:
    """Lighten each slot's slowest bin, by swaps with the next `reach` bins. Return the effort left.

    Those of its own slot come first. No slot gets slower, unless it is one bin and another gains.
    """
    times, count = packing.times, len(packing.times)
    aim = _SLOWER if ranks > 1 else _TOTAL_TIME
    tops = np.zeros(count // ranks)
    for each in range(count):
        tops[each // ranks] = max(tops[each // ranks], times[each])
    for slot in range(len(tops)):
        base, helped = slot * ranks, True
        spare = effort - 2 * effort // (len(tops) - slot + 1)  # for the slots after it
        while helped:
            heavy, light, total = base, base, 0.0
            for each in range(base, base + ranks):
                heavy = each if times[each] > times[heavy] else heavy
                light = each if times[each] < times[light] else light
                total += times[each]
            tops[slot], helped, effort = times[heavy], False, effort - 1 - ranks // 4
            is_even = times[heavy] <= total / ranks * (1 + TOLERANCE)
            if times[heavy] == 0 or (is_even and not problem.padded[TOKENS]):
                break
            for turn in range(min(reach, count)):
                if helped or effort <= spare:
                    break
                other = base + (light + turn) % ranks
                if turn >= ranks:  # the slots on both sides, the nearest first
                    far = turn - ranks
                    other = (base - 1 - far // 2 if far % 2 else base + ranks + far // 2) % count
                theirs = tops[other // ranks] if ranks > 1 else times[other]
                helped, work = _swap(problem, packing, heavy, other, aim, tops[slot], theirs)
                effort -= work
    return effort
