"""What is said when a followed folder is set up or tended in the wrong way."""

import re
import shutil
from itertools import islice

import pytest
from self_play.game_files import content, katago_file, moves_of, save, take, whole

import stepfeed as sf


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "games").mkdir()


def play(folder, *games):
    for game in games:  # the names sort against the times
        save(folder / "games" / f"{99 - game}.npz", content(game, 3, ".npz"), age=99 - game)


def source_of(data="games", episode="file", exclude=(), **window):
    window = {"episodes": 1, "timeout": 0, "journal": "journal"} | window
    window = sf.Window(**{key: value for key, value in window.items() if value is not None})
    return sf.Source(data, window=window, episode=episode, exclude=exclude)


def feed_of(collate=moves_of, **settings):
    recipe = sf.Recipe(sources={"games": source_of(**settings)}, tokens_per_step=99, cache="cache")
    return sf.Feed(recipe, collate=collate)


@pytest.mark.parametrize(
    ("settings", "keys"),
    [
        ({"episode": None, "latest": True}, ["episode: file"]),
        ({"journal": None}, ["journal"]),
        ({"journal": None, "data": "games/*.npz"}, ["journal"]),
        ({"journal": None, "data": ["games/99.npz"]}, []),
        ({"journal": None, "episode": None}, []),
        ({}, []),
    ],
)
def test_the_key_that_is_missing_to_follow_is_named(tmp_path, caplog, settings, keys):
    play(tmp_path, 0)
    assert take(feed_of(**settings))
    assert re.findall(r"never sees later.*`(.*)`", caplog.text) == keys


def delete_stale(step):
    stale = {path for window in step.windows.values() for path in window.stale_files()}
    for path in stale:
        path.unlink()
    return sorted(99 - int(path.stem) for path in stale)


def test_a_file_is_stale_once_every_window_has_left_it(tmp_path):
    sources = {
        name: source_of(episodes=episodes, min_episodes=1, samples=3)
        for name, episodes in {"new": 1, "old": 3}.items()
    }
    feed = sf.Feed(sf.Recipe(sources=sources, samples_per_step=6, cache="cache"))
    for game in range(6):
        play(tmp_path, game)
        assert delete_stale(next(iter(feed))) == [game - 3] * (game >= 3)


def test_the_files_of_a_source_without_a_window_are_never_stale(tmp_path):
    play(tmp_path, 0, 1, 2, 3)
    sources = {"new": source_of(), "first": sf.Source("games/99.npz", epochs=9)}
    feed = sf.Feed(sf.Recipe(sources=sources, samples_per_step=6, cache="cache"))
    assert delete_stale([*islice(feed, 4)][-1]) == [1, 2]


@pytest.mark.parametrize(("unit", "size"), [("episodes", 1), ("samples", 3)])
@pytest.mark.parametrize("kind", ["block", "function"])
def test_files_that_a_schedule_will_reach_back_to_are_not_stale(tmp_path, unit, size, kind):
    episodes = {
        "block": {"type": "piecewise", "points": {0: size, 6 * size: 4 * size}},
        "function": lambda count: size if count < 6 * size else 4 * size,
    }[kind]
    feed, deleted = feed_of(unit=unit, episodes=episodes, min_episodes=size), []
    for game in range(9):
        play(tmp_path, game)
        deleted += delete_stale(next(iter(feed)))
        assert game != 4 or deleted in ([0], [0, 1])
    assert deleted == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("lost", [0, 1])
def test_a_run_goes_on_with_the_rows_that_the_error_for_a_lost_file_gives(tmp_path, lost):
    window = {"episodes": 9, "min_episodes": 2, "stride": 1}
    play(tmp_path, 0, 1)
    [step] = islice(feed_of(**window), 1)
    (tmp_path / "games" / f"{99 - lost}.npz").unlink()
    play(tmp_path, 2)
    (feed := feed_of(**window)).load_state_dict(step.state)
    with pytest.raises(sf.StepfeedError, match="was deleted") as error:
        take(feed)
    first, last = map(int, re.search(r"rows (\d+) to (\d+)", str(error.value)).groups())
    (feed := feed_of(exclude=[*range(first, last + 1)], **window)).load_state_dict(step.state)
    assert take(feed) == whole(1 - lost, 2)


def test_an_indexed_backlog_keeps_its_order_when_it_is_copied_without_its_times(tmp_path):
    play(tmp_path, 0, 1, 2)
    sf.index(sf.Recipe(sources={"games": source_of()}, tokens_per_step=99, cache="first"))
    shutil.copytree("games", "moved", copy_function=shutil.copy)
    feed = feed_of(data="moved")
    assert [take(feed) for _ in range(3)] == [whole(0), whole(1), whole(2)]
    with pytest.raises(TimeoutError):
        take(feed)


def test_a_glob_that_misses_the_games_is_named(tmp_path, caplog):
    feed = feed_of(data="games/*/*.npz")
    for games in [], [0], [1]:
        play(tmp_path, *games)
        with pytest.raises(TimeoutError, match="check that `data` names where"):
            take(feed)
        assert len(re.findall(r"matches \S*/\*/\*.npz, but.*99.npz", caplog.text)) == len(games)


def test_a_state_of_another_journal_is_refused_by_that_name(tmp_path):
    play(tmp_path, 0)
    [step] = islice(feed_of(), 1)
    with pytest.raises(sf.StepfeedError, match=r"another journal than \S*second"):
        feed_of(journal="second").load_state_dict(step.state)


def test_an_array_that_only_some_files_have_is_named_once(tmp_path, caplog):
    save(tmp_path / "games" / "a.npz", katago_file(x=[1, 2]))
    save(tmp_path / "games" / "b.npz", katago_file(x=[3, 4], komi=[7, 7]))
    for _ in range(2):
        [step] = islice(feed_of(None, episodes=2), 1)
        assert sorted(sample["x"] for sample in step.batches[0].data) == [1, 2, 3, 4]
    assert caplog.text.count("have the field 'komi'") == 1
