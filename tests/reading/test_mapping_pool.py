"""The process's one pool of mappings."""

import multiprocessing
import subprocess
import sys
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import stepfeed as sf
from stepfeed.storage import mapping_pool
from stepfeed.storage.mapping import map_file, system_limit
from stepfeed.stores.tokens import TokenShard, TokenStore

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="counts mappings in /proc")


@pytest.fixture(autouse=True)
def own_pool(monkeypatch):
    monkeypatch.setattr(mapping_pool, "_queue", deque())
    monkeypatch.setattr(mapping_pool, "capacity", 100)


class Files:
    """Stores whose shards each map one file twice, as a Megatron pair maps two. Row r is [r, r]."""

    def __init__(self, folder):
        self.path, self.loads = folder / "tokens.bin", 0
        np.arange(2000).repeat(2).tofile(self.path)

    def store(self, shards):
        return TokenStore([1] * shards, self.load, "")

    def load(self, number):
        self.loads += 1
        tokens, labels = (np.frombuffer(map_file(self.path), int, 2, 16 * number) for _ in "ab")
        return TokenShard(tokens, np.array([0, 2]), labels)

    def mapped(self):
        return Path("/proc/self/maps").read_text().count(str(self.path))


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


def read_at_random(store, seed, reads=50, count=20):
    for rows in np.random.default_rng(seed).integers(0, len(store), (reads, count)):
        ids, labels = np.zeros((2, 2 * count), np.int64)
        store.copy_tokens(rows, rows * 0, rows * 0 + 2, np.arange(count) * 2, ids, labels)
        assert ids.tolist() == labels.tolist() == rows.repeat(2).tolist()


def test_all_sources_share_the_bound(files):
    sources = {str(k): files.store(20) for k in range(30)}
    for step in sf.Feed(sf.Recipe(sources=sources, samples_per_step=200, steps=5)):
        [batch] = step.batches
        assert batch.data["input_ids"][:, 0].tolist() == batch.samples.rows.tolist()
        assert files.mapped() <= 100


def test_more_files_than_the_system_would_map(files, monkeypatch):
    if system_limit() > 100_000:
        pytest.skip("this machine allows too many")
    monkeypatch.undo()
    stores = [files.store(1000) for _ in range(system_limit() // 2000 + 2)]
    assert all((store.sizes[np.arange(1000)] == 2).all() for store in stores)


@pytest.mark.parametrize("shards", [50, 51, 55, 100])
def test_misses_grow_smoothly_past_the_bound(files, shards):
    store = files.store(shards)
    store.sizes[np.arange(shards)]
    files.loads = 0
    read_at_random(store, 0, reads=200, count=5)
    assert files.loads <= 1.5 * 1000 * (1 - 50 / shards)


def test_one_read_may_touch_more_shards_than_the_pool_holds(files):
    read_at_random(files.store(2000), 0, reads=1, count=3000)
    assert files.mapped() <= 100


def test_shards_in_memory_are_never_evicted(files):
    loaded = []

    def load(number):
        loaded.append(number)
        return TokenShard(np.full(2, number), np.array([0, 2]))

    store = TokenStore([1] * 500, load, "")
    for each in (store, files.store(200), store):
        read_at_random(each, 0)
    assert len(loaded) == len(set(loaded))


def test_a_store_that_is_gone_holds_no_mapping(files):
    read_at_random(files.store(10), 0)
    assert files.mapped() == 0


def test_threads_may_evict_what_others_are_reading(files):
    store = files.store(80)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(read_at_random, [store] * 8, range(8)))
    assert files.mapped() <= 100


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_while_a_thread_reads_can_read(files):
    store = files.store(80)
    read_at_random(store, 0)

    def child():
        read_at_random(store, 1, reads=20)
        assert files.mapped() <= 100 + 3 * 40  # and what the parent's thread held

    with ThreadPoolExecutor(1) as threads:
        reading = threads.submit(read_at_random, store, 2, 300)
        for _ in range(3):
            process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
            process.start()
            process.join(60)
            assert process.exitcode == 0
        reading.result()


def test_running_out_of_address_space_is_named(tmp_path):
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(2**37)
    code = (
        "import resource, sys; from stepfeed.storage.mapping import map_file;"
        "resource.setrlimit(resource.RLIMIT_AS, (2**36, 2**36)); map_file(sys.argv[1])"
    )
    command = [sys.executable, "-c", code, tmp_path / "sparse"]
    last_line = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()[-1]
    assert "run out of memory mappings or of address space" in last_line
    assert "vm.max_map_count" in last_line
