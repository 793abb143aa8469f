"""Worst-case fair weighted queueing (WF2Q) or a random draw, cut into steps.

Each source has a queue of its next samples. The kernels draw from the queues until the steps are
cut or a queue needs attention; `Credits` states the same rules one draw at a time.
"""

import math
from enum import IntEnum

import numpy as np

from stepfeed._jit import kernel
from stepfeed._random import random_word
from stepfeed._types import Floats, Ints
from stepfeed.sampling.credits import TOTAL_WEIGHT, Credits, SampledRule
from stepfeed.sampling.heap import inlined, pop, push
from stepfeed.sampling.odds import draw_source

# Columns of `queues`, a row a source. Its samples are rows [HEAD, TAIL) of `pending`. While AT_EDGE
# of a window, the blend may not look at the next one. The rest add up what it has given.
HEAD, TAIL, AT_EDGE, GIVEN_SAMPLES, GIVEN_TOKENS, GIVEN_MEASURE = range(6)
# Columns of `pending`. The measure is what the blend shares out.
PENDING_SIZE, PENDING_MEASURE = range(2)
# Entries of `counters`. STEPS counts those closed; DRAWN, their samples and the open one's.
CAP, CAP_IS_TOKENS, STEPS, DRAWN, STEP_SAMPLES, STEP_TOKENS, PICKED = range(7)

_SAFE_CREDIT = 2.0**62


class Pause(IntEnum):
    """Why drawing stopped."""

    NONE = 0
    DONE = 1  # every step is cut, or `picks` is full
    DRAINED = 2  # the source gave the last sample in its queue
    NEEDS_WINDOW = 3  # it is the turn of a source at a window's edge
    TOO_BIG = 4  # the source's next sample is over the cap on its own
    OVERFLOW = 5


def draw(
    credits: Credits,
    weights: Ints,
    rule: SampledRule | None,
    queues: Ints,
    pending: Ints,
    counters: Ints,
    picks: Ints,
    cuts: Ints,
) -> tuple[Pause, int]:
    """Draw rows of `pending` into picks[:counters[PICKED]], and the steps' ends into `cuts`.

    Returns why it stopped, and the source concerned.
    """
    counters[PICKED] = 0
    work = (queues, pending, counters, picks, cuts)
    if rule is not None:
        # These credits may drift without bound, so they are floats.
        credits.values = credits.values.astype(np.float64)
        pause, source = _draw_sampled(
            weights,
            credits.values,
            np.uint64(rule.key),
            credits.draws,
            float(rule.alpha),
            float(rule.epsilon * TOTAL_WEIGHT),
            *work,
        )
    else:
        before = queues.copy(), counters.copy()
        try:
            values = credits.values.astype(np.int64)
            pause, source = _draw_exact(weights, values, *work)
        except OverflowError:
            pause = Pause.OVERFLOW
        if pause == Pause.OVERFLOW:
            queues[:], counters[:] = before
            return _draw_with_big_integers(credits, weights, *work)
        credits.values = values
    credits.draws += int(counters[PICKED])
    return Pause(pause), source


def _draw_with_big_integers(
    credits: Credits,
    weights: Ints,
    queues: Ints,
    pending: Ints,
    counters: Ints,
    picks: Ints,
    cuts: Ints,
) -> tuple[Pause, int]:
    """The same draws as `_draw_exact`, slowly, for samples of millions of tokens."""
    pause = Pause.NONE
    while pause == Pause.NONE:
        sizes = [int(_next_measure(queues, pending, source)) for source in range(len(weights))]
        source = credits.choose(weights, sizes, None)
        pause, measure = _take(source, queues, pending, counters, picks, cuts)
        if measure >= 0:
            credits.charge(weights, source, int(measure))
    return pause, source


@kernel
def _draw_exact(
    weights: Ints,
    credits: Ints,
    queues: Ints,
    pending: Ints,
    counters: Ints,
    picks: Ints,
    cuts: Ints,
) -> tuple[Pause, int]:
    # Time is the measure drawn so far. A source's credit is settled only when it is chosen, and
    # between two draws its eligible time and its deadline stay put, so heaps can hold them.
    count = len(weights)
    settled_at = np.zeros(count, np.int64)
    deadlines = np.empty(count, np.int64)
    waiting, eligible = np.empty((count, 2), np.int64), np.empty((count, 2), np.int64)
    waiting_count = eligible_count = now = int(np.int64(0))  # a literal would compile helpers twice
    unplaced = 0  # all sources are placed in a heap once, and after that only the chosen one
    source, pause = -1, Pause.NONE
    while pause == Pause.NONE:
        if unplaced < count:
            source, unplaced = unplaced, unplaced + 1
        if weights[source] > 0:
            weight, credit = weights[source], credits[source]
            measure = _next_measure(queues, pending, source)
            if abs(float(credit)) + float(TOTAL_WEIGHT) * measure > _SAFE_CREDIT:
                return Pause.OVERFLOW, source
            deadlines[source] = now - (credit - TOTAL_WEIGHT * measure) // weight
            if credit >= 0:
                eligible_count = push(eligible, eligible_count, deadlines[source], source)
            else:
                waiting_count = push(waiting, waiting_count, now - credit // weight, source)
        if unplaced < count:
            continue

        while waiting_count > 0 and waiting[0, 0] <= now:
            source, waiting_count = pop(waiting, waiting_count)
            eligible_count = push(eligible, eligible_count, deadlines[source], source)
        if eligible_count > 0:
            source, eligible_count = pop(eligible, eligible_count)
        else:  # only when a paused source holds credit
            source, waiting_count = _pop_soonest(waiting, waiting_count, deadlines)

        pause, measure = _take(source, queues, pending, counters, picks, cuts)
        if measure >= 0:
            now += measure
            gain = float(weights[source]) * (now - settled_at[source])
            if abs(float(credits[source])) + gain + float(TOTAL_WEIGHT) * measure > _SAFE_CREDIT:
                return Pause.OVERFLOW, source
            credits[source] += weights[source] * (now - settled_at[source]) - TOTAL_WEIGHT * measure
            settled_at[source] = now

    for other in range(count):
        if (
            abs(float(credits[other])) + float(weights[other]) * (now - settled_at[other])
            > _SAFE_CREDIT
        ):
            return Pause.OVERFLOW, other
        credits[other] += weights[other] * (now - settled_at[other])
    return pause, source


@kernel
def _draw_sampled(
    weights: Ints,
    credits: Floats,
    key: np.uint64,
    draws: int,
    alpha: float,
    epsilon: float,
    queues: Ints,
    pending: Ints,
    counters: Ints,
    picks: Ints,
    cuts: Ints,
) -> tuple[Pause, int]:
    odds = np.empty(len(weights))
    source, pause = -1, Pause.NONE
    while pause == Pause.NONE:
        word = random_word(key, np.uint64(draws + counters[PICKED]))
        uniform = math.ldexp(float(word >> np.uint64(11)), -53)
        source = draw_source(weights, credits, alpha, epsilon, uniform, odds)
        pause, measure = _take(source, queues, pending, counters, picks, cuts)
        if measure >= 0:
            for other in range(len(weights)):
                gain = weights[other] - (TOTAL_WEIGHT if other == source else 0)
                credits[other] += float(gain) * measure
    return pause, source


@inlined
def _pop_soonest(waiting: Ints, count: int, deadlines: Ints) -> tuple[int, int]:
    """Of the sources that will be eligible first, remove the one with the first deadline."""
    best = 0
    for row in range(1, count):
        source, rival = waiting[row, 1], waiting[best, 1]
        if waiting[row, 0] == waiting[0, 0] and (deadlines[source], source) < (
            deadlines[rival],
            rival,
        ):
            best = row
    push(waiting, best, waiting[0, 0] - 1, waiting[best, 1])  # raises it to the top
    return pop(waiting, count)


@inlined
def _next_measure(queues: Ints, pending: Ints, source: int) -> int:
    if queues[source, AT_EDGE] or queues[source, HEAD] == queues[source, TAIL]:
        return 1
    return pending[queues[source, HEAD], PENDING_MEASURE]  # type: ignore[no-any-return]


@inlined
def _take(
    source: int, queues: Ints, pending: Ints, counters: Ints, picks: Ints, cuts: Ints
) -> tuple[Pause, int]:
    """Add the source's next sample to a step. Returns its measure, or -1 if it was not taken."""
    head = queues[source, HEAD]
    if counters[CAP_IS_TOKENS] and counters[STEP_SAMPLES] > 0:
        closes = (
            queues[source, AT_EDGE]
            or counters[STEP_TOKENS] + pending[head, PENDING_SIZE] > counters[CAP]
        )
        if closes and _close_step(counters, cuts):
            return Pause.DONE, -1
    if head == queues[source, TAIL]:
        return Pause.NEEDS_WINDOW, -1
    size, measure = pending[head, PENDING_SIZE], pending[head, PENDING_MEASURE]
    if counters[CAP_IS_TOKENS] and size > counters[CAP]:
        return Pause.TOO_BIG, -1

    picks[counters[PICKED]] = head
    counters[PICKED] += 1
    counters[DRAWN] += 1
    counters[STEP_SAMPLES] += 1
    counters[STEP_TOKENS] += size
    queues[source, HEAD] = head + 1
    queues[source, AT_EDGE] = 0
    queues[source, GIVEN_SAMPLES] += 1
    queues[source, GIVEN_TOKENS] += size
    queues[source, GIVEN_MEASURE] += measure

    full = not counters[CAP_IS_TOKENS] and counters[STEP_SAMPLES] == counters[CAP]
    done = full and _close_step(counters, cuts)
    if head + 1 == queues[source, TAIL]:
        return Pause.DRAINED, measure
    return (Pause.DONE if done or counters[PICKED] == len(picks) else Pause.NONE), measure


@inlined
def _close_step(counters: Ints, cuts: Ints) -> bool:
    """Close the open step, and return whether it was the last one asked for."""
    cuts[counters[STEPS]] = counters[DRAWN]
    counters[STEPS] += 1
    counters[STEP_SAMPLES] = counters[STEP_TOKENS] = 0
    return bool(counters[STEPS] == len(cuts))
