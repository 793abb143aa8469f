"""What is said when a followed folder is set up or tended in the wrong way."""

import json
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


def source_of(data="games", episode="file", exclude=None, **window):
    window = {"episodes": 1, "timeout": 0, "journal": "journal"} | window
    window = sf.Window(**{key: value for key, value in window.items() if value is not None})
    return sf.Source(data, window=window).replace(episode=episode, exclude=exclude)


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
