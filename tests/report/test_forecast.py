import json
import math

import numpy as np
import pytest
from feeds import Games, Sized

import stepfeed as sf
from stepfeed.report import replay

EARLY_FLOOR = {"start_lr": 1, "stop_lr": 0.25, "decay_steps": 2, "decay_rate": 0.5}


def recipe(steps=10, samples_per_step=4, other=None, **settings):
    sources = {"a": Sized(np.arange(100) % 10 + 1)} | ({} if other is None else {"b": other})
    return sf.Recipe(sources=sources, steps=steps, samples_per_step=samples_per_step, **settings)


def test_reads_no_sample_and_has_nothing_to_regret_in_a_sound_run():
    sound = recipe(lr=EARLY_FLOOR | {"stop_lr": 1e-9})
    run = sf.forecast(sound, sf.Layout(16), 2)
    assert (run.warnings, run.notes, sound.sources["a"].data.reads) == ([], [], [])
    assert json.loads(json.dumps(run.to_dict()))["lr"] == {
        "first": 1,
        "peak": 1,
        "last": 1 / 16,
        "floor": 1e-9,
        "floor_at": None,
    }


@pytest.mark.parametrize(
    ("regretted", "ranks", "warning"),
    [
        (recipe(other=Sized([5])), 1, "source 'b' is repeated"),
        (recipe(other=sf.Source(Sized([5]), weight=0)), 1, "source 'b' is never drawn"),
        (
            recipe(other=sf.Source(Sized([5]), epochs=1)),
            1,
            "source 'b' ends early, at step 0 of 10",
        ),
        (
            recipe().replace(sources={"a": sf.Source(Sized([1] * 8), epochs=1)}),
            1,
            "runs out after 2 steps",
        ),
        (recipe(lr=EARLY_FLOOR), 1, "at its floor by step 4 of 10"),
        (recipe(lr=EARLY_FLOOR | {"decay_steps": 99}), 1, "never decays"),
        (recipe(), 16, "75% of the micro-batches are fillers"),
        (recipe(max_length=5, oversize="truncate"), 1, "source 'a' loses 27% of its tokens"),
        (
            recipe(other=sf.Source(Sized([1]), window={"episodes": 1, "samples": 99})),
            1,
            "'b' reuses each",
        ),
    ],
)
def test_warns_of_what_would_be_regretted(regretted, ranks, warning):
    run = sf.forecast(regretted, sf.Layout(16), ranks)
    assert len(run.warnings) == 1
    assert warning in run.warnings[0]
    assert f"warning: {run.warnings[0]}" in str(run)


def test_the_target_is_the_recipes_even_after_a_source_ends():
    run = sf.forecast(recipe(other=sf.Source(Sized([5]), weight=3, epochs=1)))
    assert run.sources["b"].target_share == pytest.approx(0.75)
    assert run.sources["b"].share == 5 / run.tokens


def test_static_batching_fixes_the_rows_by_the_longest_sample():
    run = sf.Recipe(sources={"a": Sized([8, 1, 1, 8, 1, 1])}, samples_per_step=6, shuffle=False)
    run = sf.forecast(run, sf.Layout(16))
    assert (run.static_batching.slots, run.static_batching.padding) == (3, pytest.approx(14 / 34))
    assert (run.batching.slots, run.batching.padding) == (2, 0)


def test_a_long_run_is_counted_exactly_and_laid_out_in_part(monkeypatch):
    monkeypatch.setattr(replay, "_MOST_MARKS", 20)
    long = recipe(steps=333, other=sf.Source(Sized([3] * 70), epochs=2), lr=lambda step: 1 + step)
    run, steps = sf.forecast(long, sf.Layout(16)), list(sf.Feed(long))
    assert (run.steps, run.tokens, run.lr.last) == (333, sum(step.tokens for step in steps), 333)
    assert run.sources["b"].ends_at == max(
        s.index for s in steps if "b" in {x.source for x in s.samples}
    )
    assert 10 <= run.batching.steps <= 20
    assert run.notes == [
        f"batching is measured on a sample of {run.batching.steps} steps; the rest is exact"
    ]


def test_an_endless_run_is_cut_short_and_says_so():
    endless = sf.Recipe(sources={"a": sf.Source(Sized([1]), epochs=math.inf)}, samples_per_step=1)
    assert sf.forecast(endless).notes == ["the run goes on; this is its first 10,000 steps"]
    assert sf.forecast(endless, steps=7).steps == 7


def test_a_growing_store_is_forecast_as_far_as_it_has_come():
    source = sf.Source(Games([5] * 9), window=sf.Window(episodes=4, stride=2, samples=40))
    run = sf.forecast(sf.Recipe(sources={"games": source}, samples_per_step=8))
    games = run.sources["games"]
    assert (run.steps, games.windows, games.reuse, games.ends_at) == (15, 3, 3, None)
    assert "not there yet" in run.notes[0]
