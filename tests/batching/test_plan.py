import json
import pickle
import tracemalloc
from dataclasses import FrozenInstanceError

import numpy as np
import pytest
import torch
from batching.plan_checks import check_plan, shape_of, steps
from hypothesis import given, settings
from hypothesis import strategies as st

import stepfeed as sf
from stepfeed.batching.micro_batch import attention_arguments

both_layouts = pytest.mark.parametrize("packed", [False, True])


def members(plan):
    return [[micro.indices.tolist() for micro in rank] for rank in plan]


@settings(max_examples=1000)
@given(steps())
def test_every_layout_gives_a_sound_plan(step):
    lengths, layout, dp_size = step
    plan = sf.plan_step(*step)
    check_plan(plan, *step)
    assert members(sf.plan_step(*step)) == members(plan)

    micro_batches = [micro for rank in plan for micro in rank]
    metrics = json.loads(json.dumps(plan.metrics, allow_nan=False))
    assert metrics["tokens"] == sum(lengths)
    assert metrics["padded_tokens"] == sum(micro.rows * micro.width for micro in micro_batches)
    assert metrics["fillers"] == sum(micro.filler for micro in micro_batches)
    assert metrics["slots_bound"] <= plan.slots
    assert layout.packed or metrics["slots_bound"] == plan.slots
    assert 0 < metrics["balance"] <= 1 + 1e-9
    assert metrics["lock_step_ratio"] >= 1 - 1e-9
    if layout.count_multiple > 1:
        assert metrics["fillers"] == max(plan.slots * dp_size - len(lengths), 0)


@settings(max_examples=600)
@given(steps(most=30), st.data())
def test_groups_share_a_micro_batch_and_only_one_too_large_is_refused(step, data):
    lengths, layout, _ = step
    labels = st.integers(0, len(lengths))
    groups = data.draw(st.lists(labels, min_size=len(lengths), max_size=len(lengths)))
    rows_of = {label: np.flatnonzero(np.equal(groups, label)).tolist() for label in groups}
    if not all(shape_of([lengths[row] for row in rows], layout) for rows in rows_of.values()):
        with pytest.raises(sf.StepfeedError, match="the group of sample"):
            sf.plan_step(*step, groups=groups)
        return
    plan = sf.plan_step(*step, groups=groups)
    check_plan(plan, *step)
    for rank in members(plan):
        for indices in rank:
            assert all(set(rows_of[groups[index]]) <= set(indices) for index in indices)


@both_layouts
@pytest.mark.parametrize("seed", range(12))
def test_large_steps_are_sound(packed, seed):
    rng = np.random.default_rng(seed)
    scale = int(rng.choice([300, 5000, 10**6]))
    lengths = rng.integers(scale // rng.choice([4, 1000]), scale // 2, 3000).tolist()
    most = int(rng.choice([3, 5, 10**20]))
    layout = sf.Layout(scale, packed=packed, max_samples=most, count_multiple=1 + seed % 3)
    dp_size = int(rng.choice([1, 7, 64]))
    check_plan(sf.plan_step(lengths, layout, dp_size), lengths, layout, dp_size)


@both_layouts
@pytest.mark.parametrize(
    ("lengths", "settings", "dp_size", "counts"),
    [
        ([6, 6, 6], {"max_tokens": 10}, 1, [[1, 1, 1]]),
        ([7000] * 16, {"max_tokens": 8000}, 2, [[1] * 8] * 2),
        ([90, 90, 90, 10], {"max_tokens": 99}, 2, [[1, 1], [1, 1]]),
        ([5, 4, 3], {"max_tokens": 100}, 4, [[1], [1], [1], [0]]),
        ([5] * 10, {"max_tokens": 100}, 4, [[3], [3], [2], [2]]),
        ([5] * 16, {"max_tokens": 100}, 4, [[4]] * 4),
        ([5] * 16, {"max_tokens": 100, "count_multiple": 4}, 1, [[4, 4, 4, 4]]),
        ([0] * 6, {"max_tokens": 100}, 2, [[3], [3]]),
        ([], {"max_tokens": 100}, 2, [[], []]),
    ],
)
def test_samples_in_each_micro_batch(packed, lengths, settings, dp_size, counts):
    layout = sf.Layout(**settings, packed=packed)
    plan = sf.plan_step(lengths, layout, dp_size)
    check_plan(plan, lengths, layout, dp_size)
    assert [[len(indices) for indices in rank] for rank in members(plan)] == counts


@both_layouts
@pytest.mark.parametrize(("lengths", "dp_size"), [([90, 90, 90, 10], 2), ([60] * 10, 4)])
def test_ranks_that_plan_apart_agree(packed, lengths, dp_size):
    layout = sf.Layout(100, packed=packed)
    shares = [sf.plan_step(lengths, layout, dp_size)[rank] for rank in range(dp_size)]
    assert len({len(share) for share in shares}) == 1
    seen = [index for share in shares for micro in share for index in micro.indices]
    assert sorted(seen) == list(range(len(lengths)))


def test_small_groups_fill_the_gaps_that_large_ones_leave():
    plan = sf.plan_step([10] * 10, sf.Layout(50), groups=list("aaabbbccdd"))
    assert members(plan) == [[[0, 1, 2, 6, 7], [3, 4, 5, 8, 9]]]


def test_a_filler_weighs_nothing_and_holds_a_short_sample_with_a_target():
    (filler,) = sf.plan_step([9, 1, 3], sf.Layout(10), 4)[3]
    assert (filler.filler, filler.weights.sum(), filler.members.tolist()) == (True, 0, [2])


@both_layouts
@pytest.mark.parametrize("budget", [3, 100])
@pytest.mark.parametrize("dp_size", [1, 2, 3])
@pytest.mark.parametrize(("loss_per", "mean"), [("token", 1.0), ("sample", 2.0)])
def test_weights_give_the_true_mean(packed, budget, dp_size, loss_per, mean):
    summed = np.array([4.0, 0.0, 0.0])
    layout = sf.Layout(budget, packed=packed)
    plan = sf.plan_step([2, 3, 3], layout, dp_size, targets=[1, 3, 0], loss_per=loss_per)
    assert sum(summed[micro.indices] @ micro.weights for rank in plan for micro in rank) == mean


@pytest.mark.parametrize("loss_per", ["token", "sample"])
def test_a_step_without_targets_has_zero_weights(loss_per):
    plan = sf.plan_step([2, 3], sf.Layout(9), targets=[0, 0], loss_per=loss_per)
    assert plan[0][0].weights.tolist() == [0, 0]


def test_restore_drops_fillers_and_spare_rows():
    plan = sf.plan_step([2, 9, 5], sf.Layout(20, widths=[10]), 4)
    outputs = [[[*micro.members, "spare"] for micro in rank] for rank in plan]
    assert plan.restore(outputs) == [0, 1, 2]
    not_rows = ([[each]] * 4 for each in ([], [1, 2, 3], None, torch.tensor(1.0), {"loss": 1}))
    for wrong in (outputs[:3], [[]] * 4, [None] * 4, *not_rows):
        with pytest.raises(sf.StepfeedError, match="outputs"):
            plan.restore(wrong)


@pytest.mark.parametrize(
    ("settings", "positions", "boundaries"),
    [
        ({}, [0, 1, 2, 0, 0, 1], [0, 3, 4, 4, 6]),
        ({"round_to": 2}, [0, 1, 2, 3, 0, 1, 0, 1], [0, 4, 6, 6, 8]),
        ({"widths": [10]}, [0, 1, 2, 0, 0, 1, 0, 1, 2, 0], [0, 3, 4, 4, 6, 9, 10]),
    ],
)
def test_segments_of_a_packed_row(settings, positions, boundaries):
    (micro,) = sf.plan_step([3, 1, 0, 2], sf.Layout(10, packed=True, **settings))[0]
    assert micro.boundaries.tolist() == boundaries
    assert attention_arguments(micro.boundaries)["position_ids"].tolist() == [positions]


@both_layouts
def test_widths_bound_the_shapes_of_a_thousand_steps(packed):
    rng, layout = np.random.default_rng(0), sf.Layout(512, packed=packed, widths=[64, 128, 256])
    plans = (
        sf.plan_step(rng.integers(1, 200, rng.integers(1, 30)), layout, 3) for _ in range(1000)
    )
    shapes = {(micro.rows, micro.width) for plan in plans for rank in plan for micro in rank}
    assert shapes == {(1 if packed else 512 // width, width) for width in layout.widths}


def test_quadratic_cost_gives_a_long_sample_less_company():
    def company(quadratic_cost):
        layout = sf.Layout(1000, packed=True, quadratic_cost=quadratic_cost)
        return members(sf.plan_step([100] + [10] * 30, layout, 2))[0][0]

    assert sorted([len(company(0)), 31 - len(company(0))]) == [11, 20]
    assert company(1) == [0]


def test_metrics_of_a_small_plan():
    assert sf.plan_step([8, 4, 2], sf.Layout(8, quadratic_cost=0), 2).metrics == {
        "samples": 3,
        "tokens": 14,
        "padded_tokens": 16,
        "padding": 0.125,
        "slots": 1,
        "slots_bound": 1,
        "fillers": 0,
        "balance": 1.0,
        "lock_step_ratio": 1.0,
    }


@both_layouts
@pytest.mark.parametrize("budget", [10**9, 10**30])
def test_a_huge_budget_takes_no_more_memory(packed, budget):
    def peak(max_tokens):
        layout = sf.Layout(max_tokens, packed=packed)
        sf.plan_step(lengths, layout, 4)
        tracemalloc.start()
        sf.plan_step(lengths, layout, 4)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    lengths = np.random.default_rng(0).integers(1, 1000, 5000)
    assert peak(budget) <= 1.1 * peak(2000)


def test_a_plan_shares_nothing_with_its_input_or_its_micro_batches():
    lengths = np.array([3, 2, 1])
    plan = sf.plan_step(lengths, sf.Layout(4))
    lengths[:] = plan.targets[:] = 0
    for micro in plan[0]:
        micro.indices[:] = micro.lengths[:] = micro.weights[:] = 0
    check_plan(pickle.loads(pickle.dumps(plan)), [3, 2, 1], sf.Layout(4), 1)


@pytest.mark.parametrize(
    "lengths",
    [
        (3, 1),
        iter([3, 1]),
        [3.0, 1.0],
        np.uint8([3, 1]),
        np.array([3, 9, 1])[::2],
        torch.tensor([3, 1]),
        torch.tensor([3, 1], dtype=torch.bfloat16),
        {"a": 3, "b": 1}.values(),
    ],
)
def test_lengths_of_any_kind(lengths):
    assert sf.plan_step(lengths, sf.Layout(6))[0][0].lengths.tolist() == [3, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lengths": [1, 101]}, "sample 1 has 101 tokens, over max_tokens 100"),
        ({"lengths": [99], "layout": sf.Layout(100, round_to=8)}, "multiple of round_to 8"),
        ({"lengths": [65], "layout": sf.Layout(100, widths=[64])}, "64, the largest of widths"),
        ({"lengths": [1, float("nan")]}, r"lengths\[1\] is nan"),
        ({"lengths": [1, float("inf")]}, r"lengths\[1\] is inf"),
        ({"lengths": [1, -2]}, r"lengths\[1\] is -2"),
        ({"lengths": [1.5]}, r"lengths\[0\] is 1.5"),
        ({"lengths": ["3"]}, "whole numbers"),
        ({"lengths": [[1], [2, 3]]}, "one value a sample"),
        ({"lengths": np.ones((2, 2))}, r"shape \(2, 2\)"),
        ({"layout": 100}, "must be a Layout"),
        ({"dp_size": 0}, "dp_size"),
        ({"targets": [1]}, "targets has 1 values for 2 samples"),
        ({"groups": [[1], [2]]}, "one label a sample"),
        ({"groups": list(torch.zeros(2, 1))}, "one label a sample"),
        ({"groups": [0, float("nan")]}, r"groups\[1\] is nan"),
        ({"loss_per": "tokens"}, "did you mean 'token'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(sf.StepfeedError, match=message):
        sf.plan_step(**{"lengths": [1, 2], "layout": sf.Layout(100), **arguments})


@pytest.mark.parametrize("rank", [2, -1, None])
def test_a_rank_that_the_plan_lacks(rank):
    with pytest.raises(sf.StepfeedError, match=f"ranks 0 to 1, not {rank}"):
        sf.plan_step([1], sf.Layout(1), 2)[rank]


@pytest.mark.parametrize(
    "settings",
    [
        {"max_tokens": 0},
        {"max_tokens": 1.5},
        {"max_tokens": float("inf")},
        {"max_samples": True},
        {"packed": "no"},
        {"round_to": 101},
        {"count_multiple": -1},
        {"widths": []},
        {"widths": 64},
        {"widths": [101]},
        {"widths": [60], "round_to": 8},
        {"quadratic_cost": float("nan")},
        {"quadratic_cost": 1e308},
    ],
)
def test_bad_layouts_name_the_setting(settings):
    with pytest.raises(sf.StepfeedError, match=next(iter(settings))):
        sf.Layout(**{"max_tokens": 100, **settings})


def test_a_layout_is_a_frozen_value():
    layout = sf.Layout(1e3, widths=[512, 256, 512])
    assert {layout} == {sf.Layout(1000, widths=(256, 512))}
    assert layout == sf.Layout(torch.tensor(1000), widths=torch.tensor([256, 512]))
    with pytest.raises(FrozenInstanceError):
        layout.max_tokens = 1
