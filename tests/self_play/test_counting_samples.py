"""Windows whose sizes count samples, as KataGo's do."""

from itertools import islice

import numpy as np
import pytest
from feeds import Games, assert_resumes_at_every_step

import stepfeed as sf


def recipe_of(store, **window):
    source = sf.Source(store, window=sf.Window(unit="samples", samples=10, timeout=0, **window))
    return sf.Recipe(sources={"games": source}, samples_per_step=10)


def bounds(feed, count=None):
    return [
        (view.start, view.stop) for step in islice(feed, count) for view in step.windows.values()
    ]


def plain_bounds(moves, reach, first, stride, start):
    """Take whole games until there are enough: forwards for the end, and then backwards."""
    last = start
    for end in range(start + 1, len(moves) + 1):
        if sum(moves[last:end]) >= (first if last == start else stride):
            begin, last = end - 1, end
            while begin > start and sum(moves[begin:end]) < reach(sum(moves[start:end])):
                begin -= 1
            yield begin, end


@pytest.mark.parametrize("seed", range(6))
def test_windows_are_the_fewest_whole_episodes_with_enough_samples(seed):
    dice = np.random.default_rng(seed)
    moves, (start, stride) = (
        dice.integers(1, 40, 50).tolist(),
        dice.integers([0, 1], [5, 90]).tolist(),
    )
    reach = sf.schedules.growing_window(60) if seed % 2 else lambda total: 1 + total * 7 % 200
    games = Games(moves, finished=True)
    recipe = recipe_of(games, episodes=reach, min_episodes=60, stride=stride, start=start)
    steps = list(feed := sf.Feed(recipe))
    assert bounds(steps) == list(plain_bounds(moves, reach, 60, stride, start))
    for step in steps[::5]:
        view = feed.window("games", step.index)
        assert (view.samples, view.reuse) == (step.samples, step.metrics["reuse/games"])
    assert_resumes_at_every_step(recipe, 4)


def test_katago_s_numbers_count_rows():
    growing = {"type": "growing_window", "minimum": 250_000}
    games = Games([10_000] * 100, finished=True)
    feed = sf.Feed(recipe_of(games, episodes=growing, min_episodes=250_000, stride=750_000))
    assert bounds(feed) == [(0, 25), (52, 100)]  # 474,967 rows are 48 files


def test_latest_waits_for_samples_and_outlasts_trimming(tmp_path):
    log = sf.EpisodeLog(tmp_path / "log")
    half = {"episodes": lambda total: total // 2, "min_episodes": 20, "stride": 10}
    recipe, state, seen = recipe_of(log, **half, latest=True, journal=tmp_path), None, []
    for new in ([5] * 4, [9], [1], [5] * 6):
        log.extend({"x": [0] * moves} for moves in new)
        feed = sf.Feed(recipe)
        if state:
            feed.load_state_dict(state)
        if new == [9]:
            with pytest.raises(TimeoutError, match="10 samples from episode 4 on, and there are 9"):
                bounds(feed, 1)
            continue
        seen += bounds(feed, 1)
        state = feed.state_dict()
        log.trim(seen[-1][0])
    assert seen == [(2, 4), (3, 6), (6, 12)]


def test_a_store_with_too_few_is_refused():
    with pytest.raises(sf.StepfeedError, match="first window needs 11 samples"):
        list(sf.Feed(recipe_of(Games([5, 5], finished=True), episodes=11)))
