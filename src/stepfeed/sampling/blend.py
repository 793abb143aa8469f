"""Blending and cutting into steps, at the speed of compiled code.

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

# Columns of `queues`, a row a source. Its samples are rows [HEAD, TAIL) of `pending`. While BLIND,
# the blend may not look at the next one. The rest add up what it has given.
HEAD, TAIL, BLIND, GIVEN_SAMPLES, GIVEN_TOKENS, GIVEN_MEASURE = range(6)
# Columns of `pending`. The measure is what the blend shares out.
PENDING_SIZE, PENDING_MEASURE = range(2)
# Entries of `cutter`. CUT counts the closed steps and DRAWN their samples, with the open step's.
CAP, CAP_IS_TOKENS, CUT, DRAWN, STEP_SAMPLES, STEP_TOKENS, PICKED = range(7)

_SAFE_CREDIT = 2.0**62


class Pause(IntEnum):
    """Why drawing stopped."""

    NONE = 0
    DONE = 1  # every step is cut, or `picks` is full
    DRAINED = 2  # the source gave the last sample in its queue
    WANTED = 3  # it is the turn of a blind source with an empty queue
    TOO_BIG = 4  # the source's next sample is over the cap on its own
    OVERFLOW = 5


def draw(
    credits: Credits,
    weights: Ints,
    rule: SampledRule | None,
    queues: Ints,
    pending: Ints,
    cutter: Ints,
    picks: Ints,
    cuts: Ints,
) -> tuple[Pause, int]:
    """Draw rows of `pending` into picks[:cutter[PICKED]], and the steps' ends into `cuts`.

    Returns why it stopped, and the source concerned.
    """
    cutter[PICKED] = 0
    work = (queues, pending, cutter, picks, cuts)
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
        before = queues.copy(), cutter.copy()
        try:
            values = credits.values.astype(np.int64)
            pause, source = _draw_exact(weights, values, *work)
        except OverflowError:
            pause = Pause.OVERFLOW
        if pause == Pause.OVERFLOW:
            queues[:], cutter[:] = before
            return _draw_with_big_integers(credits, weights, *work)
        credits.values = values
    credits.draws += int(cutter[PICKED])
    return Pause(pause), source


def _draw_with_big_integers(
    credits: Credits,
    weights: Ints,
    queues: Ints,
    pending: Ints,
    cutter: Ints,
    picks: Ints,
    cuts: Ints,
) -> tuple[Pause, int]:
    """The same draws as `_draw_exact`, slowly, for samples of millions of tokens."""
    pause = Pause.NONE
    while pause == Pause.NONE:
        sizes = [int(_next_measure(queues, pending, source)) for source in range(len(weights))]
        source = credits.choose(weights, sizes, None)
        pause, measure = _take(source, queues, pending, cutter, picks, cuts)
        if measure >= 0:
            credits.charge(weights, source, int(measure))
    return pause, source


@kernel
def _draw_exact(
    weights: Ints, credits: Ints, queues: Ints, pending: Ints, cutter: Ints, picks: Ints, cuts: Ints
) -> tuple[Pause, int]:
    # Time is the measure drawn so far. A source's credit is settled only when it is chosen, and
    # between two turns the times at which it is due and overdue stay put, so heaps can hold them.
    count = len(weights)
    settled_at = np.zeros(count, np.int64)
    deadlines = np.empty(count, np.int64)
    early, due = np.empty((count, 2), np.int64), np.empty((count, 2), np.int64)
    early_count = due_count = now = 0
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
                due_count = push(due, due_count, deadlines[source], source)
            else:
                early_count = push(early, early_count, now - credit // weight, source)
        if unplaced < count:
            continue

        while early_count > 0 and early[0, 0] <= now:
            source, early_count = pop(early, early_count)
            due_count = push(due, due_count, deadlines[source], source)
        if due_count > 0:
            source, due_count = pop(due, due_count)
        else:  # only when a paused source holds credit
            source, early_count = _pop_soonest(early, early_count, deadlines)

        pause, measure = _take(source, queues, pending, cutter, picks, cuts)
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
    cutter: Ints,
    picks: Ints,
    cuts: Ints,
) -> tuple[Pause, int]:
    odds = np.empty(len(weights))
    source, pause = -1, Pause.NONE
    while pause == Pause.NONE:
        word = random_word(key, np.uint64(draws + cutter[PICKED]))
        uniform = math.ldexp(float(word >> np.uint64(11)), -53)
        source = draw_source(weights, credits, alpha, epsilon, uniform, odds)
        pause, measure = _take(source, queues, pending, cutter, picks, cuts)
        if measure >= 0:
            for other in range(len(weights)):
                gain = weights[other] - (TOTAL_WEIGHT if other == source else 0)
                credits[other] += float(gain) * measure
    return pause, source


@inlined
def _pop_soonest(early: Ints, count: int, deadlines: Ints) -> tuple[int, int]:
    """Of the sources that will be due first, remove the one with the first deadline."""
    best = 0
    for row in range(1, count):
        source, rival = early[row, 1], early[best, 1]
        if early[row, 0] == early[0, 0] and (deadlines[source], source) < (deadlines[rival], rival):
            best = row
    push(early, best, early[0, 0] - 1, early[best, 1])  # raises it to the top
    return pop(early, count)


@inlined
def _next_measure(queues: Ints, pending: Ints, source: int) -> int:
    if queues[source, BLIND] or queues[source, HEAD] == queues[source, TAIL]:
        return 1
    return pending[queues[source, HEAD], PENDING_MEASURE]  # type: ignore[no-any-return]


@inlined
def _take(
    source: int, queues: Ints, pending: Ints, cutter: Ints, picks: Ints, cuts: Ints
) -> tuple[Pause, int]:
    """Add the source's next sample to a step. Returns its measure, or -1 if it was not taken."""
    head = queues[source, HEAD]
    if cutter[CAP_IS_TOKENS] and cutter[STEP_SAMPLES] > 0:
        closes = (
            queues[source, BLIND] or cutter[STEP_TOKENS] + pending[head, PENDING_SIZE] > cutter[CAP]
        )
        if closes and _close_step(cutter, cuts):
            return Pause.DONE, -1
    if head == queues[source, TAIL]:
        return Pause.WANTED, -1
    size, measure = pending[head, PENDING_SIZE], pending[head, PENDING_MEASURE]
    if cutter[CAP_IS_TOKENS] and size > cutter[CAP]:
        return Pause.TOO_BIG, -1

    picks[cutter[PICKED]] = head
    cutter[PICKED] += 1
    cutter[DRAWN] += 1
    cutter[STEP_SAMPLES] += 1
    cutter[STEP_TOKENS] += size
    queues[source, HEAD] = head + 1
    queues[source, BLIND] = 0
    queues[source, GIVEN_SAMPLES] += 1
    queues[source, GIVEN_TOKENS] += size
    queues[source, GIVEN_MEASURE] += measure

    full = not cutter[CAP_IS_TOKENS] and cutter[STEP_SAMPLES] == cutter[CAP]
    done = full and _close_step(cutter, cuts)
    if head + 1 == queues[source, TAIL]:
        return Pause.DRAINED, measure
    return (Pause.DONE if done or cutter[PICKED] == len(picks) else Pause.NONE), measure


@inlined
def _close_step(cutter: Ints, cuts: Ints) -> bool:
    """Close the open step, and return whether it was the last one asked for."""
    cuts[cutter[CUT]] = cutter[DRAWN]
    cutter[CUT] += 1
    cutter[STEP_SAMPLES] = cutter[STEP_TOKENS] = 0
    return bool(cutter[CUT] == len(cuts))
