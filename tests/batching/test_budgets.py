import pickle

import numpy as np
import pytest
from batching.budget_checks import (
    FIRST_FIT_KEYS,
    WORKLOADS,
    check_extras,
    check_random_plan,
    first_fit_decreasing,
    score,
    text_and_patches,
)
from batching.plan_checks import check_plan

import stepfeed as sf

LAYOUT = sf.Layout(100, packed=True, extra_limits={"patches": 10})


def members(plan):
    return [micro.indices.tolist() for rank in plan for micro in rank if not micro.filler]


def test_no_micro_batch_is_over_a_limit():
    for seed in range(600):
        plan = check_random_plan(seed)
        if plan.layout.extra_limits and seed % 4 == 0:
            assert all(plan.metrics[f"fill/{name}"] <= 1 for name in plan.layout.extra_limits)


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("name", WORKLOADS)
def test_plans_are_no_worse_than_first_fit_decreasing(name, packed):
    text, patches, layout = text_and_patches(name, 200, 77, packed)
    peers = [first_fit_decreasing(text, patches, layout, key) for key in FIRST_FIT_KEYS]
    for ranks in (1, 4, 16):
        plan = sf.plan_step(text, layout, ranks, extra_sizes={"patches": patches})
        slots, time = min(score(each, text, layout, ranks) for each in peers)
        assert plan.metrics["slots_bound"] <= plan.slots <= slots
        assert score(members(plan), text, layout, ranks)[1] <= time * (1 + 1e-9)


def test_a_padded_limit_counts_the_largest_for_each():
    sizes = {"patches": [6, 1, 1, 1]}
    assert members(sf.plan_step([1] * 4, LAYOUT, extra_sizes=sizes)) == [[0, 1, 2, 3]]
    padded = sf.Layout(100, packed=True, extra_limits={"patches": 10}, padded_extras=["patches"])
    plan = sf.plan_step([1] * 4, padded, extra_sizes=sizes)
    assert sorted(members(plan)) == [[0], [1, 2, 3]]
    assert (plan.metrics["extra/patches"], plan.metrics["fill/patches"]) == (9, 9 / 20)


def test_limits_that_do_not_bind_change_no_plan():
    lengths = np.random.default_rng(0).integers(1, 60, 50)
    plan = sf.plan_step(lengths, LAYOUT, 3, extra_sizes={"patches": [0] * 50}, buckets=["a"] * 50)
    assert members(plan) == members(sf.plan_step(lengths, sf.Layout(100, packed=True), 3))


def test_a_pipeline_has_no_filler_while_samples_last():
    layout = sf.Layout(100, count_multiple=4)
    plan = sf.plan_step(range(1, 10), layout, 2, buckets=[(1, 2), (2, 1), (1, 2)] * 3)
    assert (plan.slots, plan.metrics["fillers"], plan.metrics["buckets"]) == (4, 0, 2)


@pytest.mark.parametrize(
    "keys",
    [
        {"mini_batch_size": 16},
        {"keep_mini_batch": False, "accumulation_steps": 2},
        {"keep_mini_batch": False, "accumulation_steps": 2, "groups": np.arange(48) // 4},
    ],
)
def test_updates_keep_to_limits_and_buckets(keys):
    lengths, patches, buckets = np.random.default_rng(1).integers([[60], [11], [3]], size=(3, 48))
    sizes, seen = {"patches": patches}, []
    for plan in sf.plan_updates(
        lengths, LAYOUT, 2, shuffle=True, extra_sizes=sizes, buckets=buckets, **keys
    ):
        check_plan(plan, lengths, plan.layout, 2, plan.indices)
        check_extras(plan, LAYOUT, sizes, buckets)
        assert plan.extra_sizes["patches"].tolist() == patches[plan.indices].tolist()
        seen += plan.indices.tolist()
    assert sorted(seen) == list(range(48))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "'patches', which is no extra size: pass extra_sizes"),
        ({"extra_sizes": {"patchs": [1, 1]}}, "did you mean 'patchs'"),
        ({"extra_sizes": [1, 1]}, "by name"),
        ({"extra_sizes": {"patches": [1, 11]}}, "sample 1 has 11 patches, over"),
        ({"extra_sizes": {"patches": [1, 0.5]}}, r"\[1\] is 0.5"),
        ({"extra_sizes": {"patches": [1]}}, "1 values for 2 samples"),
        ({"extra_sizes": {"tokens": [1, 1]}}, "cannot name an extra size"),
        ({"extra_sizes": {"patches": [6, 6]}, "groups": [0, 0]}, "sample 0 has 12 patches"),
        ({"extra_sizes": {"patches": [1, 1]}, "groups": [0, 0], "buckets": [0, 1]}, "two buckets"),
        ({"extra_sizes": {"patches": [1, 1]}, "buckets": [0, np.nan]}, r"buckets\[1\] is nan"),
    ],
)
def test_bad_arguments_are_named(keys, message):
    with pytest.raises(sf.StepfeedError, match=message):
        sf.plan_step([1, 2], LAYOUT, **keys)


@pytest.mark.parametrize(
    "keys", [{"extra_limits": 5}, {"extra_limits": {"a": 0}}, {"padded_extras": ["a"]}]
)
def test_bad_limits_are_named(keys):
    with pytest.raises(sf.StepfeedError, match=next(iter(keys))):
        sf.Layout(8, **keys)


def test_a_layout_is_a_value():
    one = sf.Layout(8, extra_limits={"b": "4K", "a": 1}, padded_extras="a")
    other = sf.Layout(8, extra_limits={"a": 1, "b": 4000}, padded_extras=["a"])
    assert {one, other, pickle.loads(pickle.dumps(one))} == {one}
    assert repr(one) == repr(other)
