"""Worst-case fair weighted queueing (WF2Q) or a random draw, cut into steps.

Each source has a queue of its next samples. The kernels draw from the queues until the steps are
cut or a queue needs attention; `Tree` and `Credits` state the same rules one draw at a time.
"""

import math
from enum import IntEnum

import numpy as np

from stepfeed._jit import inlined, kernel
from stepfeed._random import random_word
from stepfeed._types import Floats, Ints
from stepfeed.sampling.credits import TOTAL_WEIGHT, Credits, SampledRule
from stepfeed.sampling.heap import pop, push
from stepfeed.sampling.odds import draw_source
from stepfeed.sampling.tree import FIRST, PARENT, SOURCE, STOP, Tree

# Columns of `queues`, a row a source. Its samples are rows [HEAD, TAIL) of `pending`. While AT_EDGE
# of a window, the blend may not look at the next one. The rest add up what it has given.
HEAD, TAIL, AT_EDGE, GIVEN_SAMPLES, GIVEN_TOKENS, GIVEN_MEASURE = range(6)
# Columns of `pending`. The measure is what the blend shares out. The stride is how far the sample
# moves its source's position: 1, and the excluded samples just before it.
PENDING_SIZE, PENDING_MEASURE, PENDING_STRIDE = range(3)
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
    tree: Tree,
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
            tree.table,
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
            pause, source = _draw_exact(tree.table, weights, values, *work)
        except OverflowError:
            pause = Pause.OVERFLOW
        if pause == Pause.OVERFLOW:
            queues[:], counters[:] = before
            return _draw_with_big_integers(tree, credits, weights, *work)
        credits.values = values
    credits.draws += int(counters[PICKED])
    return Pause(pause), source


def _draw_with_big_integers(
    tree: Tree,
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
        sizes = [int(_next_measure(queues, pending, source)) for source in range(len(queues))]
        source = tree.choose(credits, weights, sizes, None)
        pause, measure = _take(source, queues, pending, counters, picks, cuts)
        if measure >= 0:
            tree.charge(credits, weights, source, int(measure))
    return pause, source


@kernel
def _draw_exact(
    tree: Ints,
    weights: Ints,
    credits: Ints,
    queues: Ints,
    pending: Ints,
    counters: Ints,
    picks: Ints,
    cuts: Ints,
) -> tuple[Pause, int]:
    # A group's time is the measure that it has drawn so far. A member's credit is settled only when
    # it is chosen, and between two draws its eligible time and its deadline stay put, so heaps can
    # hold them. Each group has two, in the rows of its members.
    root = len(weights)
    times, settled_at = np.zeros(root + 1, np.int64), np.zeros(root, np.int64)
    deadlines = np.empty(root, np.int64)
    waiting, eligible = np.empty((root, 2), np.int64), np.empty((root, 2), np.int64)
    heap_counts = np.zeros((root + 1, 2), np.int64)
    heads = tree[:, SOURCE].copy()  # the source of each node's next sample
    leaves = np.empty(len(queues), np.int64)
    for node in range(root):
        if heads[node] >= 0:
            leaves[heads[node]] = node

    unplaced = root  # all nodes are placed once, from the bottom up; then only the chosen ones
    node, source, pause = -1, -1, Pause.NONE
    while pause == Pause.NONE:
        if unplaced > 0:
            node = unplaced = unplaced - 1
        group = tree[node, PARENT]
        base, now = tree[group, FIRST], times[group]
        waiting_count, eligible_count = heap_counts[group, 0], heap_counts[group, 1]
        if weights[node] > 0:
            weight, credit = weights[node], credits[node]
            measure = _next_measure(queues, pending, heads[node])
            if _may_overflow(credit, weight, 0, measure):
                return Pause.OVERFLOW, source
            deadlines[node] = now - (credit - TOTAL_WEIGHT * measure) // weight
            if credit >= 0:
                eligible_count = push(eligible, base, eligible_count, deadlines[node], node)
            else:
                waiting_count = push(waiting, base, waiting_count, now - credit // weight, node)

        if unplaced <= base and waiting_count + eligible_count > 0:
            while waiting_count > 0 and waiting[base, 0] <= now:
                node, waiting_count = pop(waiting, base, waiting_count)
                eligible_count = push(eligible, base, eligible_count, deadlines[node], node)
            if eligible_count > 0:
                node, eligible_count = pop(eligible, base, eligible_count)
            else:  # only when a paused member holds credit
                node, waiting_count = _pop_soonest(waiting, base, waiting_count, deadlines)
            heads[group] = heads[node]
        heap_counts[group, 0], heap_counts[group, 1] = waiting_count, eligible_count
        if unplaced > 0 or group != root:
            node = group
            continue

        source = heads[root]
        pause, measure = _take(source, queues, pending, counters, picks, cuts)
        node = member = leaves[source]
        while measure >= 0 and member != root:
            group = tree[member, PARENT]
            times[group] += measure
            elapsed, weight = times[group] - settled_at[member], weights[member]
            if _may_overflow(credits[member], weight, elapsed, measure):
                return Pause.OVERFLOW, source
            credits[member] += weight * elapsed - TOTAL_WEIGHT * measure
            settled_at[member] = times[group]
            member = group

    for node in range(root):
        elapsed = times[tree[node, PARENT]] - settled_at[node]
        if _may_overflow(credits[node], weights[node], elapsed, 0):
            return Pause.OVERFLOW, source
        credits[node] += weights[node] * elapsed
    return pause, source


@kernel
def _draw_sampled(
    tree: Ints,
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
    root = len(weights)
    odds = np.empty(root)
    source, pause = -1, Pause.NONE
    while pause == Pause.NONE:
        node, level_key = root, key
        while tree[node, SOURCE] < 0:
            word = random_word(level_key, np.uint64(draws + counters[PICKED]))
            uniform = math.ldexp(float(word >> np.uint64(11)), -53)
            first, stop = tree[node, FIRST], tree[node, STOP]
            node = draw_source(weights, credits, first, stop, alpha, epsilon, uniform, odds)
            level_key += np.uint64(1)
        source = tree[node, SOURCE]
        pause, measure = _take(source, queues, pending, counters, picks, cuts)
        while measure >= 0 and node != root:
            group = tree[node, PARENT]
            for other in range(tree[group, FIRST], tree[group, STOP]):
                gain = weights[other] - (TOTAL_WEIGHT if other == node else 0)
                credits[other] += float(gain) * measure
            node = group
    return pause, source


@inlined
def _may_overflow(credit: int, weight: int, elapsed: int, given: int) -> bool:
    return abs(float(credit)) + float(weight) * elapsed + float(TOTAL_WEIGHT) * given > _SAFE_CREDIT


@inlined
def _pop_soonest(waiting: Ints, base: int, count: int, deadlines: Ints) -> tuple[int, int]:
    """Of the members that will be eligible first, remove the one with the first deadline."""
    best = base
    for row in range(base + 1, base + count):
        node, rival = waiting[row, 1], waiting[best, 1]
        is_as_soon = waiting[row, 0] == waiting[base, 0]
        if is_as_soon and (deadlines[node], node) < (deadlines[rival], rival):
            best = row
    push(waiting, base, best - base, waiting[base, 0] - 1, waiting[best, 1])  # up to the top
    return pop(waiting, base, count)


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
    queues[source, GIVEN_SAMPLES] += pending[head, PENDING_STRIDE]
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
