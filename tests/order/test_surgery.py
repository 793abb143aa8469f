"""Edits to a running job: `skip_steps` and `set_weights`, and finding its steps afterwards."""

import json
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from feeds import Sized, ids, ids_of, steered, through_json

import stepfeed as sf
from stepfeed.order import history, state
from stepfeed.order.order import Order
from stepfeed.report.lookup import describe_step, find_row
from stepfeed.schedules import piecewise

STORED = Path(__file__).parents[1] / "stored/run-2"
A, B, C = (Sized(np.arange(60) % top + 1, f"sizes to {top}") for top in (3, 11, 5))
FLAT = sf.Recipe(sources={"a": A, "b": B}, tokens_per_step=40, steps=12, lr=lambda step: step + 1)
TREE = FLAT.replace(sources={"web": sf.Group({"a": A, "b": B}), "c": C})


def resumed(recipe, saved, **options):
    feed = sf.Feed(recipe)
    feed.load_state_dict(through_json(saved), **options)
    return feed


def state_after(recipe, steps, set_weights=None):
    return list(islice(steered(sf.Feed(recipe), set_weights), steps))[-1].state


def weighted(recipe, **weights):
    edited = {name: recipe.sources[name].replace(weight=each) for name, each in weights.items()}
    return recipe.replace(sources=recipe.sources | edited)


def test_skipping_passes_over_data_and_leaves_no_gap_in_the_counts():
    plain = ids_of(FLAT.replace(steps=17))
    recipe = FLAT.replace(skip_steps={0: 2, 4: 3})
    steps = list(sf.Feed(recipe))
    assert ids(steps) == plain[2:6] + plain[9:]
    assert [(step.index, step.lr) for step in steps] == [(n, n + 1) for n in range(12)]
    assert steps[-1].metrics["total_tokens"] == sum(step.tokens for step in steps)
    assert "skip_steps passes over" in sf.forecast(recipe).notes[0]
    assert "ends before it" in sf.forecast(FLAT.replace(skip_steps={12: 1})).warnings[0]


def test_skipped_samples_are_never_read():
    store = Sized([1] * 90)
    recipe = sf.Recipe(sources={"a": store}, samples_per_step=9, skip_steps={1: 8}, shuffle=False)
    assert len(list(sf.Feed(recipe))) == 2
    assert store.reads == [*range(9), *range(81, 90)]


def test_skips_can_be_edited_only_for_steps_to_come():
    recipe = FLAT.replace(skip_steps={4: 3})
    assert ids(resumed(recipe, state_after(FLAT, 4))) == ids_of(recipe)[4:]
    assert ids(resumed(FLAT, state_after(recipe, 4))) == ids_of(FLAT)[4:]
    for now, then in (recipe, FLAT), (FLAT, recipe), (FLAT.replace(skip_steps={4: 1}), recipe):
        with pytest.raises(sf.StepfeedError, match="only steps still to come"):
            resumed(now, state_after(then, 5))


@pytest.mark.parametrize("options", [{}, {"workers": 2}, {"workers": 1, "collate": list}])
def test_set_weights_apply_from_the_next_step_whatever_was_prefetched(options):
    expected = ids_of(FLAT, 3) + ids(resumed(weighted(FLAT, a=9), state_after(FLAT, 3)))
    steps = list(steered(sf.Feed(FLAT, **options), {3: {"a": 9}}))
    assert ids(steps) == expected != ids_of(FLAT)
    for step in steps:
        data = step.batches[0].data
        rows = [row[0] for row in (data if "collate" in options else data["input_ids"])]
        assert rows == step.batches[0].samples.rows.tolist()


def test_the_later_edit_wins(caplog):
    saved = state_after(FLAT, 5, {3: {"a": 9, "b": 3}})

    def target(feed):
        return next(iter(feed)).metrics["target_share/a"]

    assert target(resumed(FLAT.replace(steps=99), saved)) == pytest.approx(9 / 12)
    assert target(resumed(weighted(FLAT, a=2), saved)) == pytest.approx(2 / 5)
    assert "'a': the recipe's new weight ends the 9 that was set" in caplog.text
    (feed := resumed(FLAT, saved)).set_weights({"a": None})
    assert target(feed) == pytest.approx(1 / 4)


def test_set_weights_count_as_an_edit_when_seeking():
    feed = sf.Feed(FLAT)
    steps = ids(steered(feed, {3: {"a": 9}}))
    feed.seek(4)
    assert ids(feed) == steps[4:]
    for each in feed, resumed(FLAT, feed.state_dict()):
        with pytest.raises(sf.StepfeedError, match="or of other weights"):
            each.seek(2)
    assert ids(feed) == ids_of(FLAT)
    (feed := sf.Feed(FLAT)).set_weights({"a": 9})
    assert ids(feed) == ids(feed) == ids_of(weighted(FLAT, a=9))


def test_a_source_that_the_recipe_pauses_can_be_woken():
    recipe = weighted(FLAT, b=0).replace(steps=None)
    feed = sf.Feed(recipe)
    short = len(feed)
    feed.set_weights({"b": np.float32(1)})
    assert short < len(feed) == len(sf.Feed(FLAT.replace(steps=None)))


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"web/aa": 1}, "did you mean 'web/a'"),
        ({"c": -1}, "'c' must be a finite number"),
        ({"c": float("nan")}, "'c' must be a finite number"),
        ({"c": "2"}, "'c' must be a finite number"),
        ([1, 2], "takes names and weights"),
        ({"c": 0, "web/a": 0, "web/b": 0}, "every source at 0"),
        ({"web": 0}, "the data runs out"),
    ],
)
def test_bad_weights_are_refused_and_leave_the_feed_as_it_was(weights, message):
    recipe = TREE.replace(sources=TREE.sources | {"c": sf.Source(C, epochs=1)})
    feed = sf.Feed(recipe)
    before = ids(feed, 2)
    with pytest.raises(sf.StepfeedError, match=message):
        feed.set_weights(weights)
    assert before + ids(feed) == ids_of(recipe)


def test_after_an_edit_metrics_give_the_share_since():
    assert "share_since_edit/a" not in next(iter(sf.Feed(FLAT))).metrics
    edited = list(resumed(weighted(FLAT, a=9), state_after(FLAT, 6)))
    for steps in edited, list(steered(sf.Feed(FLAT), {6: {"a": 9}}))[6:]:
        tokens = [(s.source, s.stop - s.start) for step in steps for s in step.samples]
        share = sum(n for name, n in tokens if name == "a") / sum(n for _, n in tokens)
        assert steps[-1].metrics["share_since_edit/a"] == share == pytest.approx(0.9, abs=0.05)
        assert steps[-1].metrics["share/a"] < 0.75


def test_only_a_state_that_needs_it_has_format_2():
    plain = next(iter(resumed(weighted(FLAT, a=9), state_after(FLAT, 2)))).state
    assert list(plain) == [
        *("kind", "format", "step", "tokens", "draws", "scale", "recipe", "sources", "checksum")
    ]
    assert plain["format"] == 1
    for recipe in TREE, FLAT.replace(skip_steps={9: 1}), FLAT.replace(steps=None, tokens=99):
        assert state_after(recipe, 1)["format"] == 2
    assert state_after(FLAT, 2, {1: {"a": 2}})["format"] == 2


def operated_run(first=FLAT):
    """Return the steps, last recipe and last state of a run with edits of every kind."""
    steps = list(islice(steered(sf.Feed(first), {1: {"a": 5}, 2: {"b": 7}}), 4))
    second = weighted(FLAT, a=3).replace(skip_steps={5: 2}, tokens_per_step=30)
    steps += islice(steered(resumed(second, steps[-1].state), {6: {"b": None}}, 4), 3)
    third = second.replace(sources=second.sources | {"g": sf.Group({"c": C})}, steps=13)
    steps += steered(resumed(third, steps[-1].state, reset=["b"]), {9: {"g": 4}}, 7)
    return steps, third, steps[10].state


def looked_up(recipe, saved):
    order = Order(recipe)
    return order, state.load(order, through_json(saved), ())[0]


def shown(place, index):
    step = describe_step(*place, index, None, 1)
    return step["lr"], [tuple(map(each.get, sf.SampleId._fields)) for each in step["samples"]]


def test_show_and_find_know_every_step_of_an_edited_run():
    steps, recipe, saved = operated_run()
    place = looked_up(recipe, saved)
    assert [shown(place, step.index) for step in steps] == [(s.lr, list(s.samples)) for s in steps]
    for row in {sample.row for sample in steps[0].samples if sample.source == "a"}:
        found = find_row(*place, "a", row, 13)
        assert (found["searched"], found.get("unknown")) == ([0, 13], None)
        expected = [step.index for step in steps for s in step.samples if s[:2] == ("a", row)]
        assert [each["step"] for each in found["seen"]] == expected


def test_they_say_which_steps_cannot_be_known():
    steps, recipe, saved = operated_run(weighted(FLAT, a=piecewise({0: 9})))
    place = looked_up(recipe, saved)
    with pytest.raises(sf.StepfeedError, match="do not tell what steps 1 to 3 held"):
        shown(place, 2)
    assert shown(place, 5)[1] == list(steps[5].samples)
    found = find_row(*place, "a", steps[0].samples[0].row, 13)
    assert found["unknown"] == [[0, 1], [1, 4]]
    assert all(each["step"] >= 4 for each in found["seen"])


def test_a_state_forgets_its_oldest_edits_and_stays_small(monkeypatch):
    monkeypatch.setattr(history, "MAX_HISTORY_BYTES", 2000)
    monkeypatch.setattr(history, "_LONGEST_PERIOD", 100)
    recipe = FLAT.replace(steps=60)
    steps = list(steered(sf.Feed(recipe), {step: {"a": 1 + step % 5} for step in range(60)}))
    assert len(json.dumps(steps[-1].state["history"])) < 2200
    place = looked_up(recipe, steps[-1].state)
    assert shown(place, 50)[1] == list(steps[50].samples)
    with pytest.raises(sf.StepfeedError, match="do not tell"):
        shown(place, 5)


def test_a_stored_state_of_format_2_goes_on_and_knows_its_past(tmp_path):
    recipe = sf.Recipe.load(STORED / "recipe.yaml").replace(cache=tmp_path)
    saved, steps = (json.loads((STORED / name).read_text()) for name in ("state.json", "run.json"))
    feed = resumed(recipe, saved)
    assert feed.state_dict() == saved
    assert through_json(ids(feed)) == steps[saved["step"] :]
    place = looked_up(recipe, saved)
    assert through_json([shown(place, n)[1] for n in range(len(steps))]) == steps
