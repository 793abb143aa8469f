"""A run that the first release began goes on with the same steps and batches."""

import logging
import shutil

import pytest
from release.runs import RUNS, copy_to, described, digests, packing_feed, recipe_of, stored

import stepfeed as sf


def shards_in(folder):
    return {
        path.name: (path.stat().st_ino, path.stat().st_mtime_ns, path.read_bytes())
        for path in folder.glob("cache/shards/*.arrow")
    }


def resumed(feed, state, caplog):
    caplog.clear()
    with caplog.at_level(logging.WARNING, "stepfeed"):
        feed.load_state_dict(state)
    assert caplog.messages == []
    return feed


@pytest.mark.parametrize("name", RUNS)
def test_a_run_goes_on_from_the_stored_cache(name, tmp_path, caplog):
    folder, then = copy_to(tmp_path), stored(name)
    shards = shards_in(folder)
    recipe = recipe_of(name, folder)
    feed = resumed(sf.Feed(recipe), then["state"], caplog)
    assert [described(step) for step in feed] == then["after"]
    assert digests(resumed(packing_feed(recipe), then["state"], caplog)) == then["packed"]
    assert shards
    # The release could not tell an edited tar, so nothing vouches for the text that it took.
    is_built_again = name == "webdataset-field"
    assert shards.items() <= shards_in(folder).items()
    assert len(shards_in(folder)) == len(shards) + is_built_again


@pytest.mark.parametrize("name", RUNS)
def test_a_run_goes_on_with_no_cache(name, tmp_path, caplog):
    folder, then = copy_to(tmp_path), stored(name)
    shutil.rmtree(folder / "cache")
    recipe = recipe_of(name, folder)
    feed = resumed(sf.Feed(recipe), then["state"], caplog)
    assert [described(step) for step in feed] == then["after"]
    assert digests(resumed(packing_feed(recipe), then["state"], caplog)) == then["packed"]
    assert [described(step) for step in sf.Feed(recipe)] == then["before"] + then["after"]
