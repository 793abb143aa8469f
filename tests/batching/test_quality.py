from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from batching.plan_checks import brute_force, lock_step_time

import stepfeed as sf


@pytest.fixture
def quality(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return import_module("planner_quality")


@pytest.mark.parametrize("first_seed", [0, 500, 503])
def test_lock_step_time_is_near_its_bound(quality, first_seed):
    packed, padded = quality.scores("packed", first_seed), quality.scores("padded", first_seed)
    assert len(packed) == len(padded) == 42
    assert packed.mean() <= 1.003
    assert packed.max() <= 1.02
    assert padded.mean() <= 1.09


@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_no_recorded_peer_does_better(quality, layout):
    ratios, extra_slots = quality.against_best_peers(layout)
    assert len(ratios) == 63
    assert ratios.max() <= 1.005
    assert extra_slots.max() <= 0


@pytest.mark.parametrize("packed", [False, True])
def test_small_steps_against_brute_force(packed):
    rng, ratios = np.random.default_rng(7), []
    for _ in range(300):
        budget, dp_size = int(rng.integers(10, 60)), int(rng.integers(1, 4))
        lengths = rng.integers(1, budget // rng.integers(1, 4) + 1, rng.integers(2, 9)).tolist()
        layout = sf.Layout(budget, packed=packed, max_samples=int(rng.choice([2, 3, 9, 9])))
        plan = sf.plan_step(lengths, layout, dp_size)
        slots, time = brute_force(lengths, layout, dp_size)
        assert plan.slots == slots
        ratios.append(lock_step_time(plan) / time)
        assert dp_size > 1 or ratios[-1] == pytest.approx(1)
    assert min(ratios) > 1 - 1e-9
    assert np.mean(ratios) < 1.003
    assert np.mean(np.isclose(ratios, 1, atol=0.003)) > 0.95


def test_a_packing_that_first_fit_misses():
    assert sf.plan_step([5, 4, 3, 3, 3, 2], sf.Layout(10, packed=True)).slots == 2


def test_both_limits_at_once_need_long_and_short_samples_mixed():
    layout = sf.Layout(100, packed=True, max_samples=4)
    assert sf.plan_step([49, 48] * 20 + [1, 2, 3] * 40, layout).slots == 40


def test_no_rank_has_the_heaviest_micro_batch_of_every_slot():
    plan = sf.plan_step([100, 90, 80, 70], sf.Layout(100), 2)
    assert [sum(micro.width for micro in rank) for rank in plan] == [170, 170]
