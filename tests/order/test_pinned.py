"""The order is a format. Nothing here may ever change: users' runs would change with it."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from feeds import Games, Sized, ids, ids_of, through_json

import stepfeed as sf

STORED = Path(__file__).parents[1] / "stored/run-1"
SHORT, LONG = Sized(np.arange(5000) % 13 + 1), Sized(np.arange(200) * 37 % 101 + 1)
RAMP = {"type": "piecewise", "points": {0: 0.1, 20: 2}, "interpolate": True}
GROWING = {"type": "growing_window", "minimum": 10}
WINDOW = sf.Window(episodes=GROWING, min_episodes=10, stride=7, samples=90)
CLIPS = [{"seconds": (number % 9 + 1) / 7} for number in range(40)]
BASE = sf.Recipe(sources={"short": SHORT, "long": LONG}, tokens_per_step=512, steps=30, seed=7)
PINNED = {
    "exact": (BASE, "e7d446cceb1ed178"),
    "split": (BASE.replace(max_length=32, oversize="split", seed=-1), "dfa48c0a85a1b76c"),
    "skip": (
        BASE.replace(max_length=32, oversize="skip", blend={"by": "targets"}),
        "7b4ce89b5e0075a4",
    ),
    "sampled": (
        BASE.replace(blend={"rule": "sampled", "alpha": 0.7, "epsilon": 3}),
        "ad1b393c90035149",
    ),
    "whole steps": (BASE.replace(blend={"per": "step", "temperature": 3}), "aa0950f000bb8c6b"),
    "ramp": (
        BASE.replace(
            sources={"short": sf.Source(SHORT, weight=RAMP), "λ": sf.Source(LONG, epochs=0.4)}
        ),
        "eb958b050a672e53",
    ),
    "window": (
        BASE.replace(
            sources={"long": LONG, "games": sf.Source(Games([9, 30] * 400), window=WINDOW)}
        ),
        "7b840a9a5857037d",
    ),
    "floats": (
        BASE.replace(
            sources={"a": CLIPS, "b": CLIPS[:5]}, tokens_per_step=9, blend={"by": "seconds"}
        ),
        "2fc52dc164417a2e",
    ),
}


def digest(steps):
    return hashlib.sha256(json.dumps(steps).encode()).hexdigest()[:16]


@pytest.mark.parametrize("name", PINNED)
def test_the_first_steps(name):
    recipe, expected = PINNED[name]
    assert digest(ids_of(recipe)) == expected


def test_a_stored_recipe_state_and_journal_go_on_with_the_same_samples(tmp_path):
    feed = sf.Feed(sf.Recipe.load(shutil.copytree(STORED, tmp_path / "run") / "recipe.yaml"))
    feed.load_state_dict(json.loads((STORED / "state.json").read_text()))
    assert through_json(ids(feed)) == json.loads((STORED / "rest.json").read_text())


def test_a_stored_interleave_state_goes_on_with_the_same_samples():
    blend = sf.interleave({"a": iter(["x"] * 10), "b": iter(["xyz"] * 2)}, rule="sampled")
    blend.load_state_dict(json.loads((STORED / "interleave.json").read_text()))
    assert "".join(name for name, _ in blend) == "aababaaaaaaa"
