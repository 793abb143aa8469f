"""A task's own step size. Its order is checked in test_against_oracle.py."""

import json
from collections import Counter

import jsonschema
import pytest
from feeds import Sized, through_json

import stepfeed as sf
from stepfeed.errors import StepfeedError
from stepfeed.recipe.schema import recipe_schema

PER_STEP = sf.Blend(per="step", by="samples")


def tasks(a, b, **settings):
    sources = {"a": sf.Source(Sized([2] * 100), **a), "b": sf.Source(Sized([5] * 100), **b)}
    return sf.Recipe(sources=sources, **{"blend": PER_STEP, "steps": 40} | settings)


def shapes(feed):
    return Counter((step.source, len(step.samples)) for step in feed)


def test_each_task_has_its_size_and_the_others_have_the_recipes():
    a, b = {"samples_per_step": 8, "weight": 3 * 8}, {"weight": 2}
    expected = {("a", 8): 30, ("b", 2): 10}
    assert shapes(sf.Feed(tasks(a, b, tokens_per_step=14))) == expected
    assert shapes(sf.Feed(recipe := tasks(a, b | {"tokens_per_step": 14}))) == expected
    assert sf.forecast(recipe).samples == 260


def test_a_file_may_schedule_it_over_the_run(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"input_ids": [1, 2]}\n')
    ramp = {"type": "linear", "start_lr": 9, "stop_lr": 1}
    source = {"data": "a.jsonl", "samples_per_step": ramp}
    written = {"sources": {"a": source}, "blend": {"per": "step"}, "steps": 4}
    jsonschema.validate(written, recipe_schema())
    (tmp_path / "recipe.json").write_text(json.dumps(written))
    feed = sf.Feed(sf.Recipe.load(tmp_path / "recipe.json"))
    assert [len(step.samples) for step in feed] == [9, 7, 5, 3]


@pytest.mark.parametrize(
    ("edit", "count"), [({"samples_per_step": 5}, 5), ({"tokens_per_step": 8}, 4), ({}, 1)]
)
def test_it_may_be_edited_on_a_resume(edit, count, caplog):
    before = list(sf.Feed(tasks({"samples_per_step": 3}, {}, samples_per_step=1, steps=10)))
    feed = sf.Feed(tasks(edit, {}, samples_per_step=1))
    feed.load_state_dict(through_json(before[-1].state))
    after = list(feed)
    assert "source 'a': samples_per_step changed from 3" in caplog.text
    assert shapes(after).keys() == {("a", count), ("b", 1)}
    rows = [each.row for step in before + after for each in step.samples if each.source == "a"]
    assert len(set(rows)) == len(rows)


def falling(last):
    return {"type": "piecewise", "points": {0: 10, 30: last}}


ONE = {"samples_per_step": 1}


@pytest.mark.parametrize(
    ("a", "b", "settings", "message"),
    [
        (ONE, ONE, {"blend": None}, r"sources\.a\.samples_per_step: needs.*`per` to step"),
        (ONE, {}, {}, r"sources\.b\.tokens_per_step: is missing"),
        (ONE | {"tokens_per_step": 9}, ONE, {}, r"sources\.a\.samples_per_step: .*not both"),
        ({"samples_per_step": 0}, ONE, {}, "samples_per_step: must be a whole number"),
        (ONE, {"tokens_per_step": 4}, {}, r"5 tokens, over sources\.b\.tokens_per_step 4"),
        (ONE, {"tokens_per_step": falling(4)}, {}, r"over sources\.b\.tokens_per_step 4"),
        (ONE, {"samples_per_step": falling(0), "weight": falling(0)}, {}, "is 0.0 at 30"),
        (ONE, {"samples_per_step": 10**9}, {}, r"sources\.b\.samples_per_step is 1,000,000,000"),
        (
            {"samples_per_step": 10, "epochs": 1},
            {"tokens_per_step": 25, "epochs": 1},
            {},
            "runs out after 30 steps",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(a, b, settings, message):
    with pytest.raises(StepfeedError, match=message):
        next(iter(sf.Feed(tasks(a, b, **settings))))


def test_a_held_out_pass_takes_the_most_that_a_tasks_size_reaches():
    ramp = {"type": "linear", "start_lr": 9, "stop_lr": 1}
    held = tasks({"samples_per_step": ramp}, ONE, holdout=0.3).held_out()
    assert held.sources["a"].samples_per_step == 9
    assert {("a", 9), ("b", 1)} <= shapes(sf.Feed(held)).keys()


def test_repeats_are_foreseen_by_each_tasks_size(caplog):
    next(iter(sf.Feed(tasks({"samples_per_step": 50, "weight": 50}, ONE))))
    assert "many epochs: source 'a' about 10 times" in caplog.text
    assert "'b'" not in caplog.text
