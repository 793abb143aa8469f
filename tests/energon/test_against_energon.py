"""Folders that the real `energon prepare` made, against Energon's own loader."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from energon.energon_kit import metadataset, recipe_of, samples_named, samples_of, write_shard

import stepfeed as sf
from stepfeed.formats.energon.shards import Shard
from stepfeed.formats.webdataset import scanning

ENERGON = Path(os.environ.get("ENERGON_FOLDER") or Path(sys.prefix, "energon"))  # by `make test`
EXCLUDE = """exclude:
- parts/02.tar
- parts/00.tar/a{01..02}
- parts/01.tar/deep/a09
- parts/07.tar/deep/a50
"""


@pytest.fixture(scope="module")
def peer(tmp_path_factory):
    assert (ENERGON / "megatron").is_dir(), f"{ENERGON} lacks Energon: run `make test`"
    root = tmp_path_factory.mktemp("energon")
    for name in "abc":
        for shard in range(10):
            samples = samples_named("deep/" * (shard % 2) + name, range(7 * shard, 7 * shard + 7))
            write_shard(root / name / f"parts/{shard:02}.tar", samples, with_index=False)
    (root / "exclude.txt").write_text(EXCLUDE)
    inner = [
        {"path": "../a", "weight": 3, "subset": {"range": [1, 30]}, "subflavors": {"x": 1, "y": 1}},
        {"path": "../b", "split_part": "val", "subset": {"range": ["10%", "95%"]}},
    ]
    metadataset(root / "more/inner.yaml", train={"blend": inner})
    outer = [
        {
            "path": "more/inner.yaml",
            "weight": 2,
            "subset": {"range": ["7%", "83%"]},
            "subflavors": {"x": 2},
        },
        {"path": "c", "weight": 0.5},
    ]
    metadataset(root / "mix.yaml", train={"blend": outer})
    script = Path(__file__).with_name("energon_peer.py")
    environment = os.environ | {"PYTHONPATH": str(ENERGON)}
    subprocess.run([sys.executable, script], cwd=root, env=environment, check=True)
    return root, json.loads((root / "found.json").read_text())


def described(samples):
    return [[s["__key__"], s["text"].decode(), s["__subflavors__"]] for s in samples]


@pytest.mark.parametrize(("split", "count"), [("train", 32), ("val", 13), ("test", 14)])
def test_each_split_has_the_same_samples_and_nothing_is_scanned(peer, split, count, monkeypatch):
    root, found = peer
    monkeypatch.delattr(scanning, "_scan")
    keys = Shard.keys
    monkeypatch.setattr(Shard, "keys", lambda shard, numbers: keys(shard, numbers[:3]))
    ours = samples_of(recipe_of(sf.Source(root / "a", split=split), samples_per_step=1))
    assert described(ours) == found[split]
    assert len(ours) == count


def test_a_nested_metadataset_has_the_same_samples_and_shares(peer):
    root, found = peer
    assert sorted(described(samples_of(recipe_of(root / "mix.yaml")))) == sorted(found["mix"])
    run = samples_of(recipe_of(sf.Source(root / "mix.yaml", sizes="json.words"), steps=20))
    counts = Counter(Path(sample["__url__"]).parents[1].name for sample in run)
    assert {name: count / 200 for name, count in counts.items()} == pytest.approx(found["shares"])
