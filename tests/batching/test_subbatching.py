import math
import subprocess
import sys
import weakref

import numpy as np
import pyarrow as pa
import pytest
import torch
from batching.plan_checks import partitions
from hypothesis import given, settings
from hypothesis import strategies as st

from stepfeed import StepfeedError, subbatching

COSTS = st.integers(0, 30) | st.floats(0, 30) | st.sampled_from([0.1, 0.2, 0.3, 0.7])
LIMITS = st.integers(1, 60) | st.sampled_from([0.3, 0.6, 0.7, 2.1, math.inf])


def ids_of(costs, max_cost):
    return [ids for (ids,) in subbatching.split(costs=costs, max_cost=max_cost)]


@settings(max_examples=300)
@given(st.lists(COSTS, max_size=7), LIMITS)
def test_fewest_sub_batches_then_least_padding(costs, max_cost):
    def cost(ids):
        return len(ids) * max(costs[index] for index in ids)

    def legal(parts):
        return all(len(ids) == 1 or cost(ids) <= max_cost for ids in parts)

    found = ids_of(costs, max_cost)
    assert sorted(index for ids in found for index in ids) == list(range(len(costs)))
    assert legal(found)
    everything = partitions(tuple(range(len(costs))))
    best = min((len(parts), sum(map(cost, parts))) for parts in everything if legal(parts))
    assert (len(found), sum(map(cost, found))) == pytest.approx(best)


def test_split_yields_ids_and_each_list():
    assert list(subbatching.split("abcd", np.arange(4) * 10, costs=[9, 1, 2, 1], max_cost=6)) == [
        ([1, 3, 2], ["b", "d", "c"], [10, 30, 20]),
        ([0], ["a"], [0]),
    ]


def test_costs_and_a_limit_that_come_from_tensors():
    costs = -torch.tensor([1.0, 0.5, 1.0]).log()  # two of them are -0.0
    assert ids_of(costs, 3 * costs.double().max()) == [[0, 2, 1]]


def test_the_compiled_path_cuts_as_the_plain_one_does(monkeypatch):
    costs = np.random.default_rng(0).lognormal(3, 1, 3000)
    plain = ids_of(costs, 500)
    monkeypatch.setattr(subbatching, "_WORTH_COMPILING", 0)
    assert ids_of(costs, 500) == plain


def test_small_inputs_never_load_the_compiler():
    code = (
        "import sys; from stepfeed import subbatching\n"
        "subbatching.map(list, range(999), costs=range(999), max_cost=4096)\n"
        "print('numba' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_map_keeps_the_order_and_hands_on_every_keyword():
    def generator(numbers, letters, **keywords):
        yield from (
            (number, letter, keywords) for number, letter in zip(numbers, letters, strict=True)
        )

    keywords = {"progress": 1, "halve_on_oom": 2, "func": 3, "self": 4, "data": 5}
    results = subbatching.map(generator, [3, 1, 2], "cab", costs=[3, 1, 2], max_cost=4, **keywords)
    assert results == [(3, "c", keywords), (1, "a", keywords), (2, "b", keywords)]


def test_empty_input_calls_nothing():
    assert subbatching.map(pytest.fail, [], costs=[], max_cost=1) == []


def test_progress_goes_to_standard_error(capsys):
    subbatching.Mapper(progress=True).map(list, "abc", costs=[1, 1, 1], max_cost=2)
    printed = capsys.readouterr()
    assert "3/3" in printed.err
    assert not printed.out


@pytest.mark.parametrize(
    "kind", [MemoryError, torch.OutOfMemoryError, lambda: RuntimeError("MPS backend out of memory")]
)
def test_out_of_memory_halves_the_sub_batch_and_is_remembered(kind):
    calls, held = [], weakref.WeakSet()

    def at_most_two(items):
        assert not held  # the failed call's tensors are gone
        activations = torch.zeros(1)
        held.add(activations)
        calls.append(len(items))
        if len(items) > 2:
            raise kind()
        return items

    options = {"costs": [1] * 16, "max_cost": 8}
    assert subbatching.Mapper(halve_on_oom=True).map(at_most_two, range(16), **options) == [
        *range(16)
    ]
    assert calls == [8, 4] + [2] * 8
    with pytest.raises(type(kind())):
        subbatching.map(at_most_two, range(16), **options)


@pytest.mark.parametrize(("kind", "expected"), [(MemoryError, [2, 1]), (RuntimeError, [2])])
def test_halving_gives_up_on_one_item_and_on_other_errors(kind, expected):
    calls = []

    def fail(items):
        calls.append(len(items))
        raise kind

    with pytest.raises(kind):
        subbatching.Mapper(halve_on_oom=True).map(fail, "ab", costs=[1, 1], max_cost=2)
    assert calls == expected


@pytest.mark.parametrize(
    ("func", "data", "options", "message"),
    [
        (list, ["abc"], {}, r"data\[0\] has 3 items, but costs has 2"),
        (zip, ["ab", "a"], {}, r"data\[1\] has 1 items"),
        (list, [iter("ab")], {}, "make it a list"),
        (lambda items: items[:1], ["ab"], {}, "1 results for 2 items"),
        (lambda items: items * 2, ["ab"], {}, "4 results for 2 items"),
        (lambda items: None, ["ab"], {}, "not a NoneType"),
        (lambda items: torch.tensor(0.5), ["ab"], {}, "not a float"),
        (lambda items: pa.table({"x": items, "y": items}), ["ab"], {}, "not a Table"),
        (dict.fromkeys, ["ab"], {}, "not a dict"),
        (list, ["ab"], {"costs": [1, math.nan]}, r"costs\[1\] is nan"),
        (list, ["ab"], {"costs": [-1, 1]}, r"costs\[0\] is -1"),
        (list, ["ab"], {"costs": ["1", "1"]}, "must be numbers"),
        (list, ["ab"], {"max_cost": 0}, "max_cost"),
        (list, ["ab"], {"max_cost": math.nan}, "max_cost"),
    ],
)
def test_bad_arguments(func, data, options, message):
    with pytest.raises(StepfeedError, match=message):
        subbatching.map(func, *data, **{"costs": [1, 1], "max_cost": 2, **options})
