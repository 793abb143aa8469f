import json
from pathlib import Path

import numpy as np
import pytest

import stepfeed as sf
from stepfeed import schedules

CASES = json.loads(Path(__file__).with_name("lr_reference.json").read_text())["cases"]
EXP = {"type": "exp", "start_lr": 1e-3, "stop_lr": 1e-6}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_matches_deepmd_kit(case):
    lr = schedules.from_dict(case["params"], steps=case["num_steps"])
    np.testing.assert_allclose(lr(np.array(case["steps"])), case["values"], rtol=1e-12, atol=0)
    np.testing.assert_allclose(
        [lr(step) for step in case["steps"]], case["values"], rtol=1e-12, atol=0
    )
    assert type(lr(0)) is float


def test_an_explicit_decay_rate_does_not_depend_on_the_runs_length():
    block = EXP | {"decay_steps": 5000, "decay_rate": 0.9, "warmup_steps": 10}
    steps = np.arange(0, 10**6, 999)
    short, long, endless = (schedules.from_dict(block, n)(steps) for n in (100, 10**7, None))
    assert short.tolist() == long.tolist() == endless.tolist()
    assert short[-1] == 1e-6


@pytest.mark.parametrize("kind", ["exp", "cosine", "wsd"])
def test_the_final_rate_defaults_to_deepmd_kits(kind):
    lr = schedules.from_dict({"type": kind, "start_lr": 1e-3}, steps=10_000)
    assert lr(10_000) == pytest.approx(5e-8, rel=1e-12, abs=0)


def test_a_decay_rate_with_no_stop_lr_has_no_floor():
    assert schedules.exp(1.0, decay_steps=1, decay_rate=0.5)(40) == 2.0**-40


def test_a_prefactor_follows_the_rate():
    lr = schedules.exp(1e-3, 1e-8, decay_steps=10, decay_rate=0.5)
    assert schedules.prefactor(lr, start=1000, limit=1)([0, 10]).tolist() == [1000, 500.5]
    assert schedules.prefactor(lambda step: 0.25, 0.02, 1, start_lr=0.5)(7) == pytest.approx(0.51)


def test_katagos_window():
    assert schedules.growing_window(250_000)([10, 10**6, 10**7, 10**8]).tolist() == [
        250_000,
        474_967,
        1_788_252,
        7_654_480,
    ]


def test_points_may_come_from_json():
    block = {"type": "piecewise", "points": {"10": 3, "0": 1}, "interpolate": True, "_comment": "x"}
    assert schedules.from_dict(block)([0, 5, 20]).tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (EXP | {"type": "cosin"}, "did you mean 'cosine'"),
        (EXP | {"decay_step": 5}, "did you mean 'decay_steps'"),
        (EXP | {"stop_lr_ratio": 0.1}, "not both"),
        (EXP | {"stop_lr": 1}, "above start_lr"),
        (EXP | {"start_lr": None}, "start_lr: is missing"),
        (EXP | {"start_lr": 0}, "above 0"),
        (EXP | {"start_lr": "1e-3"}, "must be a number"),
        (EXP | {"start_lr": float("nan")}, "must be a number"),
        (EXP | {"decay_rate": 1.5}, "from 0 to 1"),
        (EXP | {"decay_steps": 0}, "at least 1"),
        (EXP | {"decay_steps": 2.5}, "whole number"),
        (EXP | {"warmup_steps": 5, "warmup_ratio": 0.1}, "not both"),
        (EXP | {"warmup_steps": 100}, "does not end within"),
        (EXP | {"smooth": "yes"}, "true or false"),
        (EXP | {"type": "cosine", "decay_rate": 0.9}, "unknown key for type cosine"),
        (EXP | {"type": "wsd", "stop_lr": 0}, "never reaches 0"),
        (EXP | {"type": "wsd", "decay_type": "cos"}, "did you mean 'cosine'"),
        ({"type": "piecewise", "points": {}}, "must map steps"),
        ({"type": "piecewise", "points": {-1: 2}}, "not a step"),
        ({"type": "piecewise", "points": {1: 2, "1": 3}}, "twice"),
    ],
)
def test_impossible_settings_are_errors(block, message):
    with pytest.raises(sf.StepfeedError, match=message):
        schedules.from_dict(block, steps=100)


def test_a_curve_that_needs_the_length_asks_for_it():
    with pytest.raises(sf.StepfeedError, match="give `steps`"):
        schedules.cosine(1, 0)
