import json
import os
import signal
import threading
from collections import Counter
from itertools import islice

import pytest
from feeds import Games, Sized, assert_resumes_at_every_step, ids, ids_of
from scipy import stats

import stepfeed as sf


def sliding(store, size=None, **window):
    source = sf.Source(store, window=sf.Window(**window))
    return sf.Recipe(sources={"games": source}, **(size or {"samples_per_step": 10}))


def bounds(feed, count=None):
    windows = (step.windows["games"] for step in islice(feed, count))
    return list(dict.fromkeys((window.start, window.stop) for window in windows))


def test_bounds():
    recipe = sliding(Sized([1] * 20), episodes=6, min_episodes=2, stride=3, start=4, samples=10)
    assert bounds(sf.Feed(recipe)) == [(4, 6), (4, 9), (6, 12), (9, 15), (12, 18)]


def test_a_growing_window():
    growing = {"type": "growing_window", "minimum": 250_000}
    recipe = sliding(
        range(10**6), episodes=growing, min_episodes=250_000, stride=750_000, samples=10
    )
    assert bounds(sf.Feed(recipe, collate=len)) == [(0, 250_000), (10**6 - 474_967, 10**6)]


def test_draws_are_uniform_over_samples_and_never_repeat_in_a_window():
    recipe = sliding(Games([1, 30, 2, 7], finished=True), episodes=4, samples=10)
    steps = [ids_of(recipe.replace(seed=seed))[0] for seed in range(300)]
    assert all(len(set(step)) == 10 for step in steps)
    counts = Counter(row for step in steps for _, row, *_ in step)
    assert stats.chisquare([counts[row] for row in range(40)]).pvalue > 1e-3


def test_a_small_window_is_reshuffled():
    (step,) = ids_of(sliding(Sized([1] * 5), episodes=5, samples=10))
    rows = [row for _, row, *_ in step]
    assert sorted(rows[:5]) == sorted(rows[5:]) == [0, 1, 2, 3, 4]
    assert rows[:5] != rows[5:]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("size", [{"samples_per_step": 8}, {"tokens_per_step": 9}])
def test_play_then_train_one_window_in_one_process(size, workers):
    games = Games()
    feed = sf.Feed(
        sliding(games, size, episodes=4, min_episodes=2, stride=2, samples=40, timeout=0),
        workers=workers,
    )
    steps = iter(feed)
    for index in range(4):
        games.play(5, 5)
        assert {step.windows["games"].index for step in islice(steps, 5)} == {index}
    with pytest.raises(
        TimeoutError, match="window 4 of source 'games' needs 10 episodes, and there are 8"
    ):
        next(steps)
    games.play(5, 5)
    assert next(iter(feed)).index == 20


def test_waiting_says_what_for_and_goes_on_when_it_comes(caplog):
    games = Games([5])
    feed = sf.Feed(sliding(games, episodes=2))
    threading.Timer(0.1, games.play, [5]).start()
    assert len(next(iter(feed)).samples) == 10
    assert "waiting: window 0 of source 'games' needs 2 episodes, and there are 1" in caplog.text


def test_close_ends_a_wait():
    feed = sf.Feed(sliding(Games([5, 5]), episodes=2))
    steps = iter(feed)
    next(steps)
    threading.Timer(0.1, feed.close).start()
    assert list(steps) == []
    assert feed.state_dict()["step"] == 1


def test_ctrl_c_ends_a_wait_and_loses_nothing():
    games = Games([5, 5])
    recipe = sliding(games, episodes=2, samples=15, count=2)
    feed = sf.Feed(recipe)
    first = ids(feed, 1)
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        ids(feed)
    games.play(5, 5)
    assert first + ids(feed) == ids_of(recipe)


def test_the_length_is_known_once_the_store_is_finished():
    games = Games([5] * 6)
    feed = sf.Feed(sliding(games, episodes=2))
    with pytest.raises(TypeError):
        len(feed)
    games.finished = True
    assert len(feed) == len(ids(feed)) == 3


def test_an_empty_window_is_passed_over(caplog):
    assert bounds(sf.Feed(sliding(Games([0, 10, 0, 10], finished=True), episodes=1))) == [
        (1, 2),
        (3, 4),
    ]
    assert "window 2 is empty" in caplog.text


def test_a_store_too_small_for_one_window_is_refused():
    with pytest.raises(sf.StepfeedError, match=r"has 3 episodes.*first window ends at 5"):
        sf.Feed(sliding(Sized([1] * 3), episodes=5))


@pytest.mark.parametrize(("max_length", "message"), [(8, "max_length 8"), (None, "max_tokens 20")])
def test_a_new_row_that_is_too_long_is_named(max_length, message):
    games = Games([5, 5], size=lambda row: 50 if row == 7 else 1)
    feed = sf.Feed(sliding(games, episodes=2).replace(max_length=max_length), sf.Layout(20))
    with pytest.raises(
        sf.StepfeedError, match=f"source 'games', row 7 has 50 tokens, over {message}"
    ):
        next(iter(feed))


def test_a_step_tells_of_its_window_and_any_window_can_be_inspected():
    feed = sf.Feed(
        sliding(Games([5] * 9), {"samples_per_step": 40}, episodes=4, stride=2, samples=40)
    )
    alone = feed.window("games", 2)
    step = list(islice(feed, 3))[-1]
    assert step.windows == {"games": alone}
    assert (alone.index, alone.start, alone.stop, alone.held, alone.reuse) == (2, 4, 8, 20, 4)
    assert alone.samples == step.samples == step.windows["games"].samples
    expected = {"window": 2, "window_start": 4, "window_stop": 8, "age": 1.5, "reuse": 4}
    assert {key: step.metrics[f"{key}/games"] for key in expected} == expected
    with pytest.raises(sf.StepfeedError, match="no window 3 yet"):
        feed.window("games", 3)
    with pytest.raises(sf.StepfeedError, match="did you mean 'games'"):
        feed.window("game", 0)


def test_an_edited_window_applies_from_the_next_slide():
    games = Games([10] * 30)
    feed = sf.Feed(sliding(games, episodes=4, stride=2, samples=20, count=2))
    assert bounds(feed) == [(0, 4), (2, 6)]
    edited = sf.Feed(sliding(games, episodes=8, stride=5, samples=10, count=4))
    edited.load_state_dict(feed.state_dict())
    assert bounds(edited) == [(3, 11), (8, 16)]


def latest(games, journal, **window):
    return sliding(
        games, **{"episodes": 4, "stride": 2, "samples": 10} | window, latest=True, journal=journal
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_latest_is_decided_when_the_trainer_asks_and_then_stays(tmp_path, workers):
    games = Games([5] * 5)
    recipe = latest(games, tmp_path)
    steps, seen = iter(sf.Feed(recipe, workers=workers)), []
    for new in (0, 2, 7, 3):
        games.play(*[5] * new)
        seen.append(next(steps))
        games.play(5, 5)  # enough for another window, which prefetch must leave undecided
    assert bounds(seen) == [(1, 5), (5, 9), (14, 18), (19, 23)]
    games.play(*[5] * 20)
    assert ids_of(recipe, 4, dp_rank=2, dp_size=3) == ids(seen)
    assert sf.Feed(recipe).window("games", 2).samples == seen[2].samples
    assert_resumes_at_every_step(recipe, 4)


def test_episodes_that_latest_jumps_over_are_counted(tmp_path):
    games = Games([5] * 4)
    recipe = latest(games, tmp_path)
    steps, seen = iter(sf.Feed(recipe)), []
    for new in (0, 40, 2, 5):
        games.play(*[5] * new)
        seen.append(next(steps))
    assert [step.metrics["skipped_episodes/games"] for step in seen] == [0, 36, 36, 37]
    resumed = sf.Feed(recipe)
    resumed.load_state_dict(seen[2].state)
    assert next(iter(resumed)).metrics["skipped_episodes/games"] == 37


def test_ranks_that_see_different_counts_agree_on_latest(tmp_path):
    found, all_have_looked = [], threading.Barrier(8)

    class Lagging(Games):
        def episode_count(self):
            count = super().episode_count()
            if count < 11:
                self.play(*[5] * 9)
                all_have_looked.wait()
            return count

    def train(count):
        found.extend(bounds(sf.Feed(latest(Lagging([5] * count), tmp_path)), 1))

    threads = [threading.Thread(target=train, args=[4 + rank % 7]) for rank in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == [found[0]] * 8
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"store": "x"}, "other data"),
        ({"end": 1}, "other window"),
        ({"format": 2}, "upgrade"),
        ({"end": None}, "damaged"),
    ],
)
def test_a_foreign_journal_is_refused(tmp_path, edit, message):
    recipe = latest(Games([5] * 5), tmp_path)
    ids_of(recipe, 1)
    (path,) = tmp_path.iterdir()
    path.write_text(json.dumps(json.loads(path.read_text()) | edit))
    with pytest.raises(sf.StepfeedError, match=message):
        ids_of(recipe, 1)


def test_a_step_says_when_its_window_is_used_up():
    feed = sf.Feed(sliding(Games([5] * 4), {"tokens_per_step": 4}, episodes=2))
    assert [step.windows["games"].left for step in islice(feed, 4)] == [6, 2, 0, 6]


def test_raising_start_moves_the_next_window_past_it():
    games = Games([10] * 30)
    feed = sf.Feed(sliding(games, episodes=4, stride=2, samples=10))
    bounds(feed, 2)
    edited = sf.Feed(sliding(games, episodes=4, stride=2, samples=10, start=14))
    edited.load_state_dict(feed.state_dict())
    assert bounds(edited, 2) == [(14, 18), (16, 20)]


def test_metrics_outlast_a_trim_behind_the_window(tmp_path):
    log = sf.EpisodeLog(tmp_path)
    log.extend([{"x": [1, 2]}] * 12)
    for step in islice(
        sf.Feed(sliding(log, {"samples_per_step": 4}, episodes=4, stride=2, samples=6)), 6
    ):
        log.trim(step.windows["games"].start)
        assert 0 <= step.metrics["age/games"] <= 3
    assert log.first_episode == 6


def test_a_growing_store_without_a_window_is_warned_of(caplog):
    ids_of(sf.Recipe(sources={"games": Games([5])}, samples_per_step=5))
    assert "'games' may still grow, and has no window" in caplog.text
