"""Rows that are passed over when their turn comes."""

from itertools import islice

import numpy as np
import pytest
from feeds import Games, Sized, through_json

import stepfeed as sf
from stepfeed.order import state
from stepfeed.order.order import Order
from stepfeed.report.lookup import describe_step, find_row

SIZES = np.random.default_rng(0).integers(1, 30, 1000)


def recipe_of(exclude=(), **keys):
    source = sf.Source(Sized(SIZES), exclude=exclude, epochs=keys.pop("epochs", 2))
    return sf.Recipe(sources={"s": source}, **{"tokens_per_step": 200} | keys)


def samples_of(steps):
    return [sample for step in steps for sample in step.samples]


def at(recipe, saved):
    feed = sf.Feed(recipe)
    feed.load_state_dict(through_json(saved))
    return feed


@pytest.mark.parametrize("exclude", [[5], range(0, 1000, 3), range(1, 1000)])
@pytest.mark.parametrize("cut", [{}, {"max_length": 8, "oversize": "split"}])
def test_the_others_keep_their_order(exclude, cut):
    expected = [s for s in samples_of(sf.Feed(recipe_of(**cut))) if s.row not in exclude]
    assert samples_of(sf.Feed(recipe_of(list(exclude), **cut))) == expected
    figures = sf.forecast(recipe_of(list(exclude), **cut)).sources["s"]
    assert (figures.samples, figures.epochs) == (len(expected), 2)
    assert figures.lacking == {"excluded": len(exclude)}


def test_under_concat_no_token_of_the_row_is_seen_and_no_other_sample_moves():
    cut = {"max_length": 16, "oversize": "concat", "epochs": 1}

    def rows_in(recipe):  # each token is its row's number
        feed = sf.Feed(recipe, collate=lambda samples: [set(map(int, s)) for s in samples])
        return [rows for step in feed for rows in step.batches[0].data]

    whole, excluded = rows_in(recipe_of(**cut)), {3, 500, 999}
    expected = [rows for rows in whole if not rows & excluded]
    assert len(expected) < len(whole)
    assert sorted(map(sorted, rows_in(recipe_of(excluded, **cut)))) == sorted(map(sorted, expected))


@pytest.mark.parametrize("before", [[], [7, 8], list(range(0, 1000, 2))])
def test_it_may_be_edited_mid_run(before, caplog):
    everything, after = samples_of(sf.Feed(recipe_of())), list(range(0, 1000, 5))
    feed = sf.Feed(recipe_of(before))
    seen = samples_of(islice(feed, 10))
    rest = everything[everything.index(seen[-1]) + 1 :]
    assert samples_of(at(recipe_of(after), feed.state_dict())) == [s for s in rest if s.row % 5]
    assert "source 's': exclude changed" in caplog.text


def test_a_source_whose_rest_is_excluded_ends_without_cutting_a_step_short():
    def recipe(exclude):
        sources = {"a": sf.Source(Sized([2] * 4), exclude=exclude), "b": Sized([2] * 14)}
        return sf.Recipe(sources=sources, tokens_per_step=8, shuffle=False)

    saved = next(iter(sf.Feed(recipe([])))).state
    assert [step.tokens for step in at(recipe([2, 3]), saved)] == [8, 8, 8]


def test_a_window_gives_and_lists_the_same_samples():
    window = sf.Window(episodes=2)
    source = sf.Source(Games([3] * 4, finished=True), window=window, exclude=[1, 2, 50])
    feed = sf.Feed(sf.Recipe(sources={"s": source}, samples_per_step=4))
    assert list(feed.window("s", 0).samples) == list(next(iter(feed)).samples)


def test_show_and_find_know_the_steps_on_both_sides_of_an_edit():
    feed = sf.Feed(recipe_of())
    steps = list(islice(feed, 5))
    edited = recipe_of([row := steps[2].samples[0].row])
    steps += islice(feed := at(edited, feed.state_dict()), 3)
    cursor, _ = state.load(order := Order(edited), feed.state_dict(), ())
    for step in steps:
        shown = describe_step(order, cursor, step.index, None, 1)["samples"]
        assert [each["row"] for each in shown] == [each.row for each in step.samples]
    found = find_row(order, cursor, "s", row, 10**6)
    assert ([each["step"] for each in found["seen"]], found["left_out_by"]) == ([2], "exclude")


def test_a_run_that_it_leaves_too_little_is_refused_before_its_first_step():
    recipe = recipe_of(range(500), epochs=1, tokens_per_step=None, samples_per_step=10, steps=60)
    with pytest.raises(sf.StepfeedError, match="runs out after 50 steps"):
        next(iter(sf.Feed(recipe)))


@pytest.mark.parametrize(
    ("exclude", "words"),
    [
        ([1000], "rows 0 to 999, and `exclude` names 1,000"),
        (range(1000), "leaves none of its samples"),
        ([-1], "exclude: must be a list of row numbers"),
        (["7"], "exclude: must be a list of row numbers"),
        ([True], "exclude: must be a list of row numbers"),
    ],
)
def test_rows_that_cannot_be_meant_are_refused(exclude, words):
    with pytest.raises(sf.StepfeedError, match=words):
        sf.Feed(recipe_of(exclude))
