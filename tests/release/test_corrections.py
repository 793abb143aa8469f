"""Where a correction changes a source's samples, what the release stored still opens."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from release.runs import CORRECTED, copy_to, described, recipe_of, stored

import stepfeed as sf
from stepfeed.errors import StateError

# The rows of an epoch now, and a word of the cause.
NOW = {
    "file-classes": (7, "whole sample"),
    "file-loss-mask": (7, "loss masks"),
    "file-short-loss-mask": (7, "loss masks"),
    "csv-unnamed-column": (7, "unnamed index column"),
    "lone-surrogate": (8, "half an emoji"),
    "glob-matches-folder": (8, "folders of parts"),
    "list-padded": (7, "padding"),
    "hf-saved-padded": (7, "padding"),
    "list-text-and-tokens": (7, "`text` now wins"),
}
REBUILT = list(NOW)[:5]


@pytest.mark.parametrize("name", CORRECTED)
def test_the_old_cache_gives_what_no_cache_does(name, tmp_path, caplog):
    folder = copy_to(tmp_path)
    before = {path: path.read_bytes() for path in folder.glob("cache/shards/*")}
    steps = [described(step) for step in sf.Feed(recipe_of(name, folder))]
    assert steps != stored(name)["before"] + stored(name)["after"]
    assert ("is built again" in caplog.text) == (name in REBUILT)
    assert all(path.read_bytes() == content for path, content in before.items())  # for old runs
    caplog.clear()
    sf.Feed(recipe_of(name, folder))
    assert "is built again" not in caplog.text
    shutil.rmtree(folder / "cache")
    assert [described(step) for step in sf.Feed(recipe_of(name, folder))] == steps


@pytest.mark.parametrize("has_cache", [True, False])
@pytest.mark.parametrize("name", CORRECTED)
def test_an_old_state_keeps_its_place_in_the_epoch(name, has_cache, tmp_path, caplog):
    folder, state, (rows, cause) = copy_to(tmp_path), stored(name)["state"], NOW[name]
    if not has_cache:
        shutil.rmtree(folder / "cache")
    feed, record = sf.Feed(recipe_of(name, folder)), state["sources"]["s"]
    caplog.clear()
    feed.load_state_dict(state)
    if name == "file-loss-mask":  # its samples are the same, with one more field
        assert caplog.messages == []
    else:
        [warning] = caplog.messages
        assert "source 's'" in warning
        assert cause in warning
    new_state = feed.state_dict()
    rest = [sample for step in feed for sample in step.samples]
    assert {sample.epoch for sample in rest} == {1}
    assert len({sample.row for sample in rest}) == rows - (record["given"][0] - record["extent"])
    caplog.clear()
    feed.load_state_dict(new_state)
    assert caplog.messages == []
    assert [sample for step in feed for sample in step.samples] == rest


def test_a_correction_excuses_no_edit_to_a_new_state(tmp_path):
    folder = copy_to(tmp_path)
    state = next(iter(sf.Feed(recipe_of("file-classes", folder)))).state
    with (folder / "data/classes.jsonl").open("a") as file:
        file.write('{"input_ids": [1, 2], "labels": 0}\n')
    with pytest.raises(StateError, match=r"files were edited: \S+classes.jsonl"):
        sf.Feed(recipe_of("file-classes", folder)).load_state_dict(state)


READ_ONLY = """
import sys
from pathlib import Path
from release.runs import described, recipe_of, stored
import stepfeed as sf

for name in sys.argv[1:]:
    feed = sf.Feed(recipe_of(name, Path.cwd()))
    feed.load_state_dict(stored(name)["state"])
    assert [described(step) for step in feed] == stored(name)["after"], name
"""


def test_a_read_only_index_is_used_with_a_warning_if_a_correction_applies(tmp_path):
    folder = copy_to(tmp_path)
    for path in [*folder.rglob("*"), folder]:
        path.chmod(0o555)
    # Root writes anywhere, unless it gives that up.
    prefix = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    names = ["jsonl", "csv", "webdataset-field", *REBUILT]
    done = subprocess.run(
        [*prefix, sys.executable, "-c", READ_ONLY, *names],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    warnings = [line for line in done.stderr.splitlines() if "so it is used as it is" in line]
    assert [NOW[n][1] in line for n, line in zip(REBUILT, warnings, strict=True)] == [True] * 5
    assert "an edit inside a shard may go unnoticed" in done.stderr
