"""What must hold of every plan, and slow plain ways to find the best one."""

import math
from functools import cache

import numpy as np
from hypothesis import strategies as st

import stepfeed as sf


@st.composite
def layouts(draw):
    round_to = draw(st.sampled_from([1, 1, 2, 8]))
    max_tokens = draw(st.integers(round_to, 120) | st.just(10**9))
    multiples = st.integers(1, min(max_tokens, 120) // round_to).map(lambda k: k * round_to)
    return sf.Layout(
        max_tokens,
        packed=draw(st.booleans()),
        max_samples=draw(st.none() | st.integers(1, 6)),
        round_to=round_to,
        count_multiple=draw(st.sampled_from([1, 1, 2, 3])),
        widths=draw(st.none() | st.lists(multiples, min_size=1, max_size=3)),
        quadratic_cost=draw(st.sampled_from([0, 1 / 24576, 0.5, 1e9])),
    )


@st.composite
def steps(draw, most=60):
    """Return lengths that each fit, a layout, and a number of ranks."""
    layout = draw(layouts())
    longest = draw(st.integers(1, min(layout.longest, 120)))
    count = draw(st.integers(0, most))
    lengths = draw(st.lists(st.integers(0, longest), min_size=count, max_size=count))
    return lengths, layout, draw(st.integers(1, 5))


def round_up(number, multiple):
    return -(-number // multiple) * multiple


def shape_of(lengths, layout):
    """Return the rows and width of a micro-batch of these samples, or None if they do not fit."""
    rooms = [round_up(length, layout.round_to) for length in lengths]
    width = max(sum(rooms) if layout.packed else max(rooms), layout.round_to)
    rows = 1 if layout.packed else len(lengths)
    if layout.widths:
        width = min((allowed for allowed in layout.widths if allowed >= width), default=math.inf)
    most = layout.max_samples or math.inf
    if rows * width > layout.max_tokens or len(lengths) > most:
        return None
    if layout.widths and not layout.packed:
        rows = min(layout.max_tokens // width, most)
    return rows, width


def check_plan(plan, lengths, layout, dp_size, rows=None):
    """Fail on an overrun, a lost or doubled sample, unequal counts, or a wrong shape or flag."""
    ranks = list(plan)
    assert [len(rank) for rank in ranks] == [plan.slots] * dp_size
    assert plan.slots % layout.count_multiple == 0
    placed = [index for rank in ranks for micro in rank for index in micro.indices.tolist()]
    assert sorted(placed) == (list(range(len(lengths))) if rows is None else sorted(rows))
    for number, rank in enumerate(ranks):
        assert [m.indices.tolist() for m in plan[number]] == [m.indices.tolist() for m in rank]
        for slot, micro in enumerate(rank):
            held = [lengths[member] for member in micro.members]
            assert micro.lengths.tolist() == held
            assert (micro.rows, micro.width) == shape_of(held, layout)
            assert micro.last == (slot == plan.slots - 1)
            assert len(micro.weights) == len(micro.indices)
            assert len(held) == 1 if micro.filler else np.array_equal(micro.members, micro.indices)


def partitions(items):
    if not items:
        yield []
        return
    for rest in partitions(items[1:]):
        yield [items[:1], *rest]
        for index, part in enumerate(rest):
            yield [*rest[:index], items[:1] + part, *rest[index + 1 :]]


def time_of(lengths, layout):
    def cost(length):
        return length + layout.quadratic_cost * length**2

    return sum(map(cost, lengths)) if layout.packed else len(lengths) * cost(max(lengths))


def lock_step_time(plan):
    times = [[0 if m.filler else time_of(m.lengths, plan.layout) for m in rank] for rank in plan]
    return np.max(times, axis=0).sum()


def brute_force(lengths, layout, dp_size):
    """Return the fewest slots, and the least lock-step time with that many."""
    timed = cache(lambda part: time_of(part, layout) if shape_of(part, layout) else math.inf)
    best = (math.inf, math.inf)
    for parts in partitions(tuple(lengths)):
        times = sorted(map(timed, parts), reverse=True)
        if times[0] < math.inf:
            slots = round_up(-(-len(parts) // dp_size), layout.count_multiple)
            best = min(best, (slots, sum(times[::dp_size])))
    return best
