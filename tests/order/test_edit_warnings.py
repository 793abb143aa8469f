"""Settings and edits that are allowed, but likely miss their aim."""

import numpy as np
import pytest
from feeds import Sized
from views.view_kit import recipe_of, rows_of

import stepfeed as sf


def recipe(source=(), data=None, **keys):
    sources = {"a": sf.Source(data or Sized([3] * 99), **dict(source)), "b": Sized([2] * 99)}
    return sf.Recipe(sources=sources, tokens_per_step=12, **keys)


def resume(before, after, caplog, **options):
    saved = next(iter(sf.Feed(before))).state
    caplog.clear()
    sf.Feed(after).load_state_dict(saved, **options)
    return caplog.text


@pytest.mark.parametrize(
    ("source", "step", "warns"),
    [
        ({}, 5, False),
        ({"weight": 2}, 5, True),
        ({"exclude": [1]}, 5, True),
        ({"weight": 2}, 1, False),
    ],
)
def test_another_edit_moves_the_data_that_a_later_skip_passes_over(source, step, warns, caplog):
    logged = resume(recipe(), recipe(source, skip_steps={step: 1}, lr=0.1), caplog)
    assert ("passes over other data" in logged) == warns


def test_a_reset_says_what_it_risks_and_when_it_is_not_needed(caplog):
    keys = {"holdout": 0.2, "exclude": [3]}
    before, after = recipe(keys), recipe(keys, Sized([3] * 99, "other"))
    risks = "trained on may be held out.*`exclude` may name other rows"
    with pytest.raises(sf.StepfeedError, match=f"this once.*{risks}"):
        resume(before, after, caplog)
    assert "is reset: rows that were trained on" in resume(before, after, caplog, reset=["a"])
    assert "could have gone on" in resume(before, before, caplog, reset=["a"])


def test_set_weights_are_named_on_resuming(caplog):
    (feed := sf.Feed(recipe())).set_weights({"a": 0})
    sf.Feed(recipe()).load_state_dict(feed.state_dict())
    assert "still hold, in place of the recipe's: {'a': 0" in caplog.text


@pytest.mark.parametrize("unit", ["steps", "tokens"])
def test_points_that_were_meant_as_tokens(unit, caplog):
    block = {"type": "piecewise", "points": {0: 1, "0.8K": 0.5}, "unit": unit}
    for run in (recipe({"weight": block}, tokens="1K"), recipe(lr=block, tokens="1K")):
        caplog.clear()
        next(iter(sf.Feed(run)))
        for text in (caplog.text, " ".join(sf.forecast(run).warnings)):
            assert ("turns at step 800, which the run never" in text) == (unit == "steps")


@pytest.mark.parametrize("eos", [None, 300])
def test_raw_tokens_that_do_not_fit_the_recipe(eos, tmp_path, caplog):
    np.array([5, 6, 300] * 200, np.uint16).tofile(path := tmp_path / "train.bin")
    keys = {"max_length": 8, "oversize": "concat", "separate_documents": True, "holdout": 0.05}
    run = recipe_of(path, keys | {"tokenizer": "bytes"}, dtype="uint16", eos=eos)
    assert sum("set `eos`" in each for each in sf.forecast(run).warnings) == (0 if eos else 2)
    assert "has the token 300, and the recipe's tokenizer has only 257" in caplog.text


@pytest.mark.parametrize("masked", [False, True])
def test_concat_of_answers(masked):
    rows = [{"input_ids": [1, 2, 3, 4], "labels": [-100, -100 if masked else 2, 3, 4]}] * 9
    run = sf.forecast(recipe_of(rows, {"max_length": 3, "oversize": "concat"}))
    assert any("may lose its question" in each for each in run.warnings) == masked


def test_a_filter_can_keep_nulls_and_take_written_counts():
    records = [{"input_ids": [1, 2], "n": n} for n in (None, 999, 1501)]
    assert rows_of(recipe_of(records, where="n is null or n > 1.5K")) == [0, 2]
    assert rows_of(recipe_of(records, where="n IS NOT NULL")) == [1, 2]
