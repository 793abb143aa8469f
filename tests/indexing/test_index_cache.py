"""What is kept, what is done again, and what is noticed."""

import json
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from corpora import indexed, jsonl, numbered, samples_of, texts_of, write

import stepfeed as sf
from stepfeed.errors import DataError, StoreError
from stepfeed.indexing import digests
from stepfeed.indexing.tasks import run_task
from stepfeed.storage.file import File

STORED = Path(__file__).parents[1] / "stored" / "index"


class Watcher(ThreadPoolExecutor):
    """Notes the files that it is asked to index, and those that it is asked to hash."""

    def __init__(self, before_task=lambda: None):
        super().__init__(2)
        self.before_task = before_task
        self.tasks, self.indexed, self.hashed = 0, set(), set()

    def submit(self, function, first, *rest):
        if function is run_task:
            self.before_task()
            self.tasks += 1
            self.indexed |= {Path(source.name).name for source in first.inputs}
        else:
            self.hashed |= {path.name for path in first}
        return super().submit(function, first, *rest)


def watched(root, **settings):
    with Watcher() as watcher:
        return indexed(root / "data", watcher, cache=root / "cache", **settings), watcher


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_has_settled", lambda *_: True)  # as if written long ago
    for name in "abc":
        write(tmp_path / "root/data" / f"{name}.jsonl", jsonl([name, name * 2]))
    watched(tmp_path / "root")
    return tmp_path / "root"


def test_an_index_that_is_up_to_date_is_opened_without_reading_the_data(root):
    store, watcher = watched(root)
    assert texts_of(store) == ["a", "aa", "b", "bb", "c", "cc"]
    assert watcher.indexed == watcher.hashed == set()
    assert texts_of(pickle.loads(pickle.dumps(store))) == texts_of(store)


def test_a_start_with_nothing_changed_looks_up_no_digest(root, monkeypatch):
    monkeypatch.setattr(digests.Digests, "recall", lambda *_: pytest.fail("it was looked up"))
    assert texts_of(watched(root)[0]) == ["a", "aa", "b", "bb", "c", "cc"]


def test_only_the_files_that_changed_are_done_again(root):
    before = watched(root)[0].fingerprint
    times = (root / "data/b.jsonl").stat()
    write(root / "data/b.jsonl", jsonl(["B", "BB"]))  # the same size, and then the same time
    os.utime(root / "data/b.jsonl", ns=(times.st_atime_ns, times.st_mtime_ns))
    write(root / "data/0.jsonl", jsonl(["new"]))
    (root / "data/c.jsonl").touch()
    store, watcher = watched(root)
    assert texts_of(store) == ["new", "a", "aa", "B", "BB", "c", "cc"]
    assert watcher.indexed == {"0.jsonl", "b.jsonl"}
    assert store.origin(2) == f"{root}/data/a.jsonl, line 2"
    assert store.fingerprint != before


def test_a_file_written_within_a_tick_of_the_clock_is_not_trusted_by_its_times():
    second = 10**9
    assert not digests._has_settled(File("a", 1, 0, 5 * second), 6 * second)
    assert digests._has_settled(File("a", 1, 0, 5 * second + 1), 6 * second)


def test_many_small_files_share_shards_and_a_change_stays_local(tmp_path):
    texts = numbered(1200)
    for number, text in enumerate(texts):
        write(tmp_path / "data" / f"{number:04}.txt", text)
    assert 1 < watched(tmp_path)[1].tasks < 12
    write(tmp_path / "data/0000a.txt", "new")
    store, watcher = watched(tmp_path)
    assert texts_of(store) == [texts[0], "new", *texts[1:]]
    assert store.origin(1200) == f"{tmp_path}/data/1199.txt"
    assert watcher.tasks == 1


def test_the_fingerprint_follows_the_samples_and_not_the_place(root, tmp_path):
    def fingerprint(path, **settings):
        return indexed(path, **settings).fingerprint

    content = jsonl([{"text": "a", "title": "b", "n": 1}])
    path = write(tmp_path / "one.jsonl", content)
    assert fingerprint(path) == fingerprint(write(tmp_path / "far/two.jsonl", content))
    assert fingerprint(path) == fingerprint(path, columns=("n",), keep_text=True)
    assert fingerprint(path) != fingerprint(path, field="title")


def test_a_corpus_moves_with_its_index(root, tmp_path):
    before = watched(root)[0].fingerprint
    store, watcher = watched(root.rename(tmp_path / "moved"))
    assert (store.fingerprint, watcher.indexed, watcher.hashed) == (before, set(), set())
    assert store.origin(0) == f"{tmp_path}/moved/data/a.jsonl, line 1"
    copy = shutil.copytree(tmp_path / "moved", tmp_path / "copy", copy_function=shutil.copyfile)
    store, watcher = watched(copy)
    assert (store.fingerprint, watcher.indexed) == (before, set())


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_bit, Path.unlink, lambda path: os.truncate(path, 100)])
def test_a_damaged_shard_is_noticed_and_built_again(root, damage, caplog):
    damage(min(root.glob("cache/shards/*.arrow")))
    store, watcher = watched(root)
    assert texts_of(store) == ["a", "aa", "b", "bb", "c", "cc"]
    assert watcher.tasks == 1
    assert "a shard of 'web' is damaged or missing" in caplog.text


@pytest.mark.parametrize("content", ["", "[]", '{"format": 1}', None])
def test_damaged_listings_and_stamps_cost_only_time(root, content):
    for path in root.glob("cache/*/*.json"):
        write(
            path, path.read_text().replace('"rows": 2', '"rows": 1') if content is None else content
        )
    assert texts_of(watched(root)[0]) == ["a", "aa", "b", "bb", "c", "cc"]


def test_verify_reads_every_byte_whatever_the_times_say(root):
    shards = {path.name for path in root.glob("cache/shards/*.arrow")}
    assert watched(root, verify=True)[1].hashed == {"a.jsonl", "b.jsonl", "c.jsonl", *shards}


def test_a_cache_that_is_removed_during_a_run_is_explained(root):
    store = watched(root)[0]
    shutil.rmtree(root / "cache")
    with pytest.raises(StoreError, match="removed or damaged while in use"):
        samples_of(store)


def test_a_file_that_changes_while_it_is_indexed_is_refused(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl(["old"]))
    with (
        Watcher(lambda: write(path, jsonl(["newer"]))) as watcher,
        pytest.raises(DataError, match="changed while it was indexed"),
    ):
        indexed(path, watcher)
    assert texts_of(indexed(write(path, jsonl(["old"])))) == ["old"]


def test_a_cache_that_cannot_be_made(tmp_path):
    path = write(tmp_path / "a.txt", "a")
    with pytest.raises(StoreError, match="cannot be written: set `cache`"):
        indexed(path, cache=path / "cache")


def test_a_newer_format_is_refused(root):
    for path in root.glob("cache/shards/*.json"):
        write(path, json.dumps({"format": 3}))
    with pytest.raises(StoreError, match="format 3, newer than this release's 2"):
        watched(root)


def test_an_index_of_format_1_still_opens(tmp_path):
    root = shutil.copytree(STORED / "v1", tmp_path / "v1")
    store, watcher = watched(root, columns=("score",), keep_text=True, bad_records="skip")
    assert watcher.indexed == set()
    assert store.fingerprint == "ae42347f9cba758b867b89e3"
    assert texts_of(store) == ["2+2=4", "héllo"]
    assert samples_of(store)[0]["labels"].tolist() == [-100, -100, -100, -100, 52, 256]
    assert samples_of(store)[1]["score"] == store.column("score")[[1]] == 2.5
    assert store.origin(1) == f"{root}/data/b.jsonl, line 2"
    assert store.losses() == {"bad_records": 1}


def test_only_what_was_left_long_ago_is_swept_away(root):
    old, recent = (write(root / f"cache/drafts/{name}.draft", "") for name in "ab")
    os.utime(old, (0, 0))
    watched(root, verify=True)
    assert (old.exists(), recent.exists()) == (False, True)


def test_an_index_of_format_2_and_its_state_still_open(tmp_path):
    root = shutil.copytree(STORED.parent, tmp_path / "stored") / "index/v2"
    shards = {path: path.stat().st_ino for path in root.glob("cache/shards/*.arrow")}
    feed = sf.Feed(sf.Recipe.load(root / "recipe.yaml"), sf.Layout(8, packed=True))
    feed.load_state_dict(state := json.loads((root / "state.json").read_text()))
    assert feed.state_dict() == state
    [step] = feed
    data = step.batches[0].data
    assert (data["labels"].tolist(), step.targets) == ([1, 0], 2)
    assert data["gain"].tolist() == [[0.5, 1.5, 2.5, 3.5, 4.5]]
    assert data["loss_mask"].tolist() == [[0, 1, 0, 1, 1]]
    assert {path: path.stat().st_ino for path in root.glob("cache/shards/*.arrow")} == shards
