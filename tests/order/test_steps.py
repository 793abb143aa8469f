"""Step sizes, epochs, cuts, the run's length, and what is refused before the first step."""

import math
import pickle
from itertools import islice

import numpy as np
import pytest
from feeds import Sized, ids, ids_of
from hypothesis import given, settings
from hypothesis import strategies as st

import stepfeed as sf
from stepfeed.sources import surveys


def single(sizes, **settings):
    source = {key: settings.pop(key) for key in ("epochs", "weight") if key in settings}
    return sf.Recipe(sources={"books": sf.Source(Sized(sizes), **source)}, **settings)


def test_a_step_takes_samples_until_the_next_would_pass_the_cap():
    steps = sf.Feed(single([4, 5, 2, 8, 0, 10, 1], tokens_per_step=10, shuffle=False))
    assert [[each.row for each in step.samples] for step in steps] == [[0, 1], [2, 3, 4], [5], [6]]


def test_the_last_step_may_be_short():
    assert [len(step) for step in ids_of(single([1] * 10, samples_per_step=4))] == [4, 4, 2]


@pytest.mark.parametrize(
    ("epochs", "samples"), [(0.29, 29), (2.5, 250), (1e-9, 1), (1 / 3 * 0.3, 10)]
)
def test_fractional_epochs(epochs, samples):
    (step,) = ids_of(single([1] * 100, samples_per_step=999, epochs=epochs))
    assert len(step) == len(set(step)) == samples


@pytest.mark.parametrize(
    ("oversize", "spans", "counted"),
    [
        ("split", [(0, 0, 4), (1, 0, 4), (1, 3, 7), (1, 6, 9), (2, 0, 2)], "split"),
        ("truncate", [(0, 0, 4), (1, 0, 4), (2, 0, 2)], "truncated"),
        ("skip", [(0, 0, 4), (2, 0, 2)], "skipped"),
    ],
)
def test_oversize_rows_are_cut_and_counted(oversize, spans, counted, caplog):
    caplog.set_level("INFO")
    recipe = single([4, 9, 2], samples_per_step=9, max_length=4, oversize=oversize, shuffle=False)
    (step,) = sf.Feed(recipe)
    assert [(each.row, each.start, each.stop) for each in step.samples] == spans
    assert step.metrics[f"{counted}/books"] == 1
    assert f"1 of 3 rows are over max_length 4 and are {counted}" in caplog.text


@given(st.lists(st.integers(1, 60), min_size=1, max_size=20), st.integers(2, 12))
@settings(max_examples=40)
def test_splitting_loses_no_target(sizes, max_length):
    rows = [[1000 * row + token for token in range(size)] for row, size in enumerate(sizes)]
    recipe = sf.Recipe(
        sources={"a": rows}, tokens_per_step=50, max_length=max_length, oversize="split"
    )
    labels = [
        batch.data["labels"].ravel()
        for step in sf.Feed(recipe, sf.Layout(30))
        for batch in step.batches
    ]
    found = np.concatenate(labels)
    assert sorted(found[found >= 0]) == [token for row in rows for token in row[1:]]


def test_a_large_source_is_surveyed_once(monkeypatch):
    monkeypatch.setattr(surveys, "CACHED_FROM", 2000)

    class Counting:
        asked = 0

        def __len__(self):
            return 50_000

        def __getitem__(self, rows):
            self.asked += np.size(rows)
            return rows % 9 + 1

    store = Sized([1] * 50_000)
    recipe = sf.Recipe(sources={"a": store}, samples_per_step=8, max_length=5, oversize="split")
    runs = []
    for _ in range(2):
        store.sizes = Counting()
        runs.append((ids_of(recipe, 3), store.sizes.asked))
    assert runs[0][0] == runs[1][0]
    assert runs[1][1] < 2000 < 50_000 < runs[0][1]


@pytest.mark.parametrize(
    ("recipe", "layout", "message"),
    [
        (
            single([5, 9140], samples_per_step=1, max_length=8192),
            None,
            "source 'books', row 1 has 9,140 tokens, over max_length 8,192: raise it, or set",
        ),
        (
            single([5, 101], samples_per_step=1),
            sf.Layout(100),
            "row 1 has 101 tokens, over max_tokens 100",
        ),
        (single([5, 99], samples_per_step=1), sf.Layout(100, round_to=8), "round_to"),
        (single([5, 99], samples_per_step=1), sf.Layout(100, widths=[64]), "widths"),
        (
            single([5] * 99 + [11], tokens_per_step=10),
            None,
            "row 99 has 11 tokens, over tokens_per_step 10",
        ),
        (single([0, 0], samples_per_step=1), None, "every size is 0"),
        (single([], samples_per_step=1), None, "no samples"),
        (single([1, -1], samples_per_step=1), None, "row 1 has size -1"),
        (single([1, 1.5], samples_per_step=1), None, "row 1 has size 1.5"),
        (single([1, math.nan], samples_per_step=1), None, "row 1 has size nan"),
        (single([9], samples_per_step=1, max_length=4, oversize="skip"), None, "every row"),
        (single([1], samples_per_step=1, blend={"by": "targets"}), None, "0 targets in every"),
        (single([1] * 9, samples_per_step=2, epochs=1, steps=6), None, "runs out after 5 steps"),
        (single([3] * 9, tokens_per_step=7, epochs=2, steps=10), None, "runs out after 9 steps"),
        (single([1], samples_per_step=lambda step: 0), None, "samples_per_step is 0.0 at 0"),
        (single([1], samples_per_step=1, weight=lambda step: -1), None, "weight -1.0 at step 0"),
        (single([1], samples_per_step=1, lr=lambda step: math.nan), None, "lr is nan"),
        (
            single(
                [1],
                samples_per_step=1,
                epochs=math.inf,
                lr={"type": "cosine", "start_lr": 1, "stop_lr": 0},
            ),
            None,
            "lr: depends on the run's length",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(recipe, layout, message):
    with pytest.raises(sf.StepfeedError, match=message):
        next(iter(sf.Feed(recipe, layout)))


def test_a_skipped_row_does_not_count_against_the_layout():
    recipe = single([5, 500], samples_per_step=1, max_length=100, oversize="skip")
    assert len(ids(sf.Feed(recipe, sf.Layout(10)))) == 1


def test_a_ramped_run_has_its_length_and_reaches_its_floor():
    ramp = {"type": "piecewise", "points": {0: 4, 8: 8}, "interpolate": True}
    lr = {
        "type": "wsd",
        "start_lr": 1,
        "stop_lr": 0.1,
        "decay_phase_ratio": 0.5,
        "decay_type": "linear",
    }
    feed = sf.Feed(single([1] * 140, samples_per_step=ramp, lr=lr))
    steps = list(feed)
    assert [len(step.samples) for step in steps][:10] == [4, 4, 5, 5, 6, 6, 7, 7, 8, 8]
    assert len(feed) == len(steps) == 20
    assert [step.lr for step in steps] == sf.schedules.from_dict(lr, 20)(range(20)).tolist()
    assert steps[-1].lr - 0.1 == pytest.approx(steps[-2].lr - steps[-1].lr)  # one step to go


def test_a_rate_may_follow_the_tokens_seen():
    lr = {"type": "linear", "start_lr": 1, "stop_lr": 0, "unit": "tokens"}
    until_the_data_ends = single([5] * 8, tokens_per_step=14, lr=lr)
    with_a_length = single([5], tokens_per_step=14, steps=4, lr=lr | {"steps": 40})
    for recipe in until_the_data_ends, with_a_length:
        assert [step.lr for step in sf.Feed(recipe)] == [1, 0.75, 0.5, 0.25]
    with pytest.raises(sf.StepfeedError, match="give `steps` in this block, as a number of tokens"):
        with_a_length.replace(lr=lr)


def held(points):
    return {"type": "piecewise", "points": points}


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (single([1], samples_per_step=1, weight=held({0: 1, 50: 0}), steps=99), "after 50 steps"),
        (single([1], samples_per_step=1, weight=held({0: 0, 5: 1})), "every weight is 0 at step 0"),
        (single([10], tokens_per_step=held({0: 99, 20: 5, 30: 99}), steps=99), "tokens_per_step 5"),
        (single([1], samples_per_step=held({0: 4, 20: 0, 30: 4}), steps=99), "is 0.0 at 20"),
        (
            sf.Recipe(
                sources={
                    "a": sf.Source(Sized([1] * 9), epochs=1),
                    "b": sf.Source(Sized([1]), weight=held({0: 0, 500: 1})),
                },
                samples_per_step=1,
                steps=10**12,
            ),
            "after 9 steps",
        ),
        (
            sf.Recipe(
                sources={
                    "a": sf.Source(range(99), window={"episodes": 9, "samples": 8, "count": 3})
                },
                samples_per_step=4,
                steps=7,
            ),
            "after 6 steps",
        ),
    ],
)
def test_a_later_step_that_cannot_work_is_refused_before_the_first(recipe, message):
    with pytest.raises(sf.StepfeedError, match=message):
        next(iter(sf.Feed(recipe)))


@pytest.mark.parametrize("epochs", [None, 10**15])
def test_a_curriculum_of_a_trillion_steps_starts_without_a_replay(epochs):
    handover = 10**11
    sources = {
        "short": sf.Source(Sized([10]), weight=held({0: 1, handover: 0}), epochs=epochs),
        "long": sf.Source(Sized([200]), weight=held({0: 0, handover: 1}), epochs=epochs),
    }
    recipe = sf.Recipe(sources=sources, tokens_per_step=held({0: 64, handover: 512}), steps=10**12)
    assert next(iter(sf.Feed(recipe))).tokens == 60


def test_a_feed_and_its_steps_can_be_pickled():
    feed = sf.Feed(single(np.arange(50_000) % 9 + 1, samples_per_step=4, steps=5), workers=1)
    steps = iter(feed)
    step = next(steps)
    assert len(pickled := pickle.dumps(step)) < 10_000
    assert (pickle.loads(pickled).state, pickle.loads(pickled).metrics) == (
        step.state,
        step.metrics,
    )
    assert ids(pickle.loads(pickle.dumps(feed))) == ids(steps)
    assert step.samples[step.samples.rows > 0] == step.samples[[0, 1, 2, 3]] == step.samples


def test_an_endless_feed_has_no_length_and_is_true():
    feed = sf.Feed(single([1, 2], samples_per_step=3, epochs=math.inf))
    with pytest.raises(TypeError, match="give the recipe `steps`"):
        len(feed)
    assert feed
    assert len(ids(feed, 50)) == 50


@pytest.mark.parametrize("steps", [None, 5])
def test_iter_continues_an_unfinished_feed_and_restarts_a_finished_one(steps):
    feed = sf.Feed(single([1] * 10, samples_per_step=2, steps=steps))
    first = ids(feed, 2) + ids(feed)
    assert len(first) == 5
    assert ids(feed, 5) == ids(feed) == first


def test_a_run_resumed_at_its_end_does_not_train_again():
    feed = sf.Feed(single([1] * 10, samples_per_step=2))
    feed.load_state_dict(list(feed)[-1].state)
    assert ids(feed) == []


@pytest.mark.parametrize("steps", [None, 20])
def test_seek_reads_nothing_and_refuses_to_pass_the_end(steps):
    recipe = single(range(1, 41), samples_per_step=2, steps=steps)
    expected, reads = ids_of(recipe), recipe.sources["books"].data.reads
    reads.clear()
    feed = sf.Feed(recipe)
    for step in (17, 3, 20, 0, 9):
        feed.seek(step)
    with pytest.raises(sf.StepfeedError, match="the run has 20 steps"):
        feed.seek(21)
    assert reads == []
    assert ids(feed) == expected[9:]


def test_a_run_that_ends_with_data_paused_says_so(caplog):
    late = sf.Source(Sized([1]), weight={"type": "piecewise", "points": {0: 0, 99: 1}})
    assert (
        len(ids_of(sf.Recipe(sources={"a": Sized([1] * 3), "late": late}, samples_per_step=1))) == 3
    )
    assert "'late' still had data, but a weight of 0" in caplog.text


def test_metrics_are_flat_numbers():
    recipe = sf.Recipe(
        sources={"a": Sized([2] * 4), "b": Sized([6] * 4)}, samples_per_step=4, steps=9, lr=0.5
    )
    metrics = next(islice(sf.Feed(recipe, sf.Layout(12)), 1, None)).metrics
    assert {type(value) for value in metrics.values()} == {int, float}
    expected = {
        "lr": 0.5,
        "tokens": 12,
        "total_tokens": 24,
        "targets": 8,
        "padding": 0,
        "balance": 1,
    }
    expected |= {
        "share/a": 0.5,
        "target_share/a": 0.5,
        "epochs/a": 1.5,
        "epochs/b": 0.5,
        "skipped/b": 0,
    }
    assert {key: metrics[key] for key in expected} == expected
