import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import stepfeed as sf

STORED = Path(__file__).parents[1] / "stored" / "episode-log-zstd"


def episode(number):
    return {
        "board": np.eye(19, dtype="float32")[None].repeat(2, axis=0) * number,
        "legal": np.ones((2, 100), bool),
        "small": np.full((2, 3), number, "int8"),
        "outcome": [1.0, -1.0],
        "input_ids": [[1, 2, number], [4]],
        "loss_mask": [[0, 1, 1], [1]],
        "visits": [[], [number]],
        "note": ["", "é" * number],
        "raw": [b"\0" * number, b"a"],
    }


def everything(log):
    rows = np.array(log.episode_rows(log.first_episode, log.episode_count()))[::-1]
    samples = [
        {
            name: (type(v), np.asarray(v).dtype, repr(np.asarray(v).tolist()))
            for name, v in s.items()
        }
        for s in log.read(rows)
    ]
    sizes = log.sizes[rows]
    numbers = sizes, log.targets(rows, 0 * sizes, sizes), log.column("outcome")[rows]
    return samples, [each.tolist() for each in numbers]


def size(log):
    return sum(path.stat().st_size for path in log.path.rglob("*.arrow"))


def test_it_reads_as_a_plain_log_does_through_merges_and_trims(tmp_path):
    plain = sf.EpisodeLog(tmp_path / "plain")
    small = pickle.loads(pickle.dumps(sf.EpisodeLog(tmp_path / "small", compression="zstd")))
    for log in (plain, small):
        for first in range(0, 40, 10):
            log.extend(map(episode, range(first, first + 10)))
    assert everything(small) == everything(plain)
    for log in (plain, small):
        log.trim(7)
        log.compact()
    assert everything(small) == everything(plain)
    assert size(small) < size(plain) / 4
    assert small.read([20])[0]["board"].flags.writeable
    with pytest.raises(sf.StepfeedError, match="column 'board' holds"):
        small.append(episode(1) | {"board": np.zeros((2, 9, 9), "float32")})


def test_it_is_chosen_once_and_a_plain_log_keeps_format_1(tmp_path):
    sf.EpisodeLog(tmp_path).append(episode(1))
    manifest = json.loads((tmp_path / "episode-log.json").read_text())
    assert (manifest["format"], "compression" in manifest) == (1, False)
    with pytest.raises(sf.StepfeedError, match="created without compression"):
        sf.EpisodeLog(tmp_path, compression="zstd")
    with pytest.raises(sf.StepfeedError, match="'zstd' or None"):
        sf.EpisodeLog(tmp_path / "new", compression="gzip")


def test_the_stored_example_of_format_2_opens_and_damage_is_noticed(tmp_path):
    shutil.copytree(STORED, tmp_path / "stored")
    (plain := sf.EpisodeLog(tmp_path / "plain")).extend(map(episode, range(2)))
    assert everything(sf.EpisodeLog(tmp_path / "stored")) == everything(plain)
    [segment] = (tmp_path / "stored/segments").iterdir()
    segment.write_bytes(segment.read_bytes().replace(b"\x28\xb5\x2f\xfd", b"\x28\xb5\x2f\0"))
    with pytest.raises(sf.StepfeedError, match=r"\.arrow is damaged"):
        sf.EpisodeLog(tmp_path / "stored").read([0])
