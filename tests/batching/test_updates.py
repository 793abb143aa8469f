import numpy as np
import pytest
import torch
from batching.plan_checks import check_plan, steps
from hypothesis import given, settings
from hypothesis import strategies as st

import stepfeed as sf

LAYOUT = sf.Layout(100)


def rows_of(*arguments, **options):
    return [plan.indices.tolist() for plan in sf.plan_updates(*arguments, **options)]


@given(steps(), st.integers(1, 20), st.booleans(), st.sampled_from(["token", "sample"]))
def test_updates_are_those_of_static_batching(step, size, shuffle, loss_per):
    lengths, *_ = step
    options = {"mini_batch_size": size, "shuffle": shuffle, "epochs": 2, "loss_per": loss_per}
    plans = list(sf.plan_updates(*step, **options))
    rows = [plan.indices.tolist() for plan in plans]
    static = [list(range(len(lengths)))[k : k + size] for k in range(0, len(lengths), size)]
    assert rows == rows_of([1] * len(lengths), LAYOUT, **options)
    assert list(map(len, rows)) == list(map(len, static * 2))
    assert shuffle or rows == static * 2
    for plan, own in zip(plans, rows, strict=True):
        check_plan(plan, *step, rows=own)
        assert plan.restore([[micro.indices for micro in rank] for rank in plan]) == own
        total = sum(micro.weights @ micro.lengths for r in plan for micro in r if not micro.filler)
        assert total == pytest.approx(int(any(lengths[row] for row in own)))


@pytest.mark.parametrize("budget", [9, 20, 10**9])
def test_eight_samples_make_the_same_two_updates_at_every_budget(budget):
    rows = rows_of([9, 1, 8, 2, 7, 3, 6, 4], sf.Layout(budget), 2, mini_batch_size=4)
    assert rows == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_the_shuffle_is_pinned_and_differs_by_epoch_and_seed():
    def first_updates(**options):
        return rows_of([1] * 12, LAYOUT, mini_batch_size=6, shuffle=True, **options)[::2]

    epochs = first_updates(epochs=3)
    assert epochs == [[1, 4, 5, 7, 8, 9], [1, 4, 5, 7, 9, 11], [0, 2, 4, 6, 8, 9]]
    assert first_updates(seed=1)[0] not in epochs


@pytest.mark.parametrize("kind", [np.array, torch.tensor, iter, lambda x: list(torch.tensor(x))])
def test_groups_of_any_kind(kind):
    assert rows_of([1] * 4, LAYOUT, mini_batch_size=1, groups=kind([7, 3, 7, 3])) == [
        [0, 2],
        [1, 3],
    ]


@pytest.mark.parametrize(
    ("size", "expected"),
    [(4, ["aaa", "bbbbb", "cc"]), (7, ["aaa", "bbbbbcc"]), (8, ["aaabbbbb", "cc"])],
)
def test_groups_stay_whole_and_are_never_padded(size, expected):
    groups = list("abcabcabbb")
    updates = rows_of([60] * 10, LAYOUT, 2, mini_batch_size=size, groups=groups)
    assert ["".join(sorted(groups[row] for row in rows)) for rows in updates] == expected


@settings(max_examples=200)
@given(steps(most=40), st.integers(1, 3), st.booleans(), st.sampled_from([None, 1, 3]))
def test_updates_of_a_fixed_number_of_micro_batches(step, multiple, shuffle, group_size):
    lengths, layout, dp_size = step
    slots = multiple * layout.count_multiple
    groups = group_size and np.arange(len(lengths)) // group_size
    options = {"keep_mini_batch": False, "accumulation_steps": slots, "shuffle": shuffle}
    parts = [lengths[k : k + 3] for k in range(0, len(lengths), 3)] if group_size == 3 else []
    if any(sf.plan_step(part, layout, dp_size).slots > slots for part in parts):
        with pytest.raises(sf.StepfeedError, match="raise accumulation_steps"):
            sf.plan_updates(*step, groups=groups, **options)
        return
    plans = list(sf.plan_updates(*step, groups=groups, **options))
    assert sorted(row for plan in plans for row in plan.indices) == list(range(len(lengths)))
    for plan in plans:
        check_plan(plan, *step, rows=plan.indices)
        assert plan.slots == slots
    if groups is None:
        assert len(plans) == -(-sf.plan_step(*step).slots // slots)
    else:
        assert sum(len(set(groups[plan.indices])) for plan in plans) == len(set(groups))


def test_fixed_updates_take_as_many_groups_as_fit():
    options = {"keep_mini_batch": False, "accumulation_steps": 2, "groups": np.arange(22) // 2}
    assert list(map(len, rows_of([20] * 22, LAYOUT, **options))) == [10, 10, 2]


def test_changing_one_update_leaves_the_others_alone():
    lengths = np.array([3, 4, 5, 6])
    plans = sf.plan_updates(lengths, LAYOUT, epochs=3)
    first = next(plans)
    kept = dict(first.metrics)
    second = next(plans)
    second.metrics["tokens"] = -1
    for array in (lengths, second.indices, second.lengths, second.targets, second.weights):
        array[:] = 0
    for plan in (first, next(plans)):
        check_plan(plan, [3, 4, 5, 6], LAYOUT, 1)
        assert plan.metrics == kept


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengths": [1, 1, 101], "mini_batch_size": 1}, "sample 2 has 101 tokens"),
        ({"mini_batch_size": 0}, "mini_batch_size"),
        ({"epochs": 0}, "epochs"),
        ({"loss_per": "row"}, "loss_per"),
        ({"groups": [1]}, "groups has 1 values"),
        ({"accumulation_steps": 2}, "needs keep_mini_batch=False"),
        ({"keep_mini_batch": False}, "needs accumulation_steps"),
        ({"keep_mini_batch": False, "accumulation_steps": 3}, "count_multiple 2"),
    ],
)
def test_bad_options_are_refused_before_the_first_update(options, message):
    with pytest.raises(sf.StepfeedError, match=message):
        sf.plan_updates(
            **{"lengths": [1, 2], "layout": sf.Layout(100, count_multiple=2), **options}
        )
