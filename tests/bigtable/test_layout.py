import json
import pickle
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from bigtable.minigo_table import LONG_AGO, MinigoTable, all_rows, example, move_example, moves_in
from episode_log.marked_episodes import episode, marks_of
from google.cloud.bigtable import data

from stepfeed import Store
from stepfeed.errors import DataError, SettingError, StoreError
from stepfeed.stores import protocol
from stepfeed.stores.bigtable import open_bigtable

STORED = Path(__file__).parents[1] / "stored" / "bigtable-ledger" / "table.json"


@pytest.fixture
def requests(monkeypatch):
    """Every read that reaches the client, with the keys of its answer."""
    made, read_rows = [], data.Table.read_rows

    def spy(table, query):
        rows = read_rows(table, query)
        made.append((query, [row.row_key for row in rows]))
        return rows

    monkeypatch.setattr(data.Table, "read_rows", spy)
    return made


def test_an_empty_table_is_a_growing_store(url):
    store = open_bigtable(url, create=True)
    for kind in (Store, protocol.HasEpisodes, protocol.Grows, protocol.HasLosses):
        assert isinstance(store, kind)
    assert (store.episode_count(), len(store.episode_rows(0, 0))) == (0, 0)
    assert not store.is_finished()
    assert store.extend([]) == range(0)
    with pytest.raises(StoreError, match="counter is at 0"):
        store.episode_rows(0, 2)


@pytest.mark.parametrize(("games", "count"), [({0: 2, 1: 1, 2: 3}, 3), ({1: 2, 2: 1, 3: 3}, 4)])
def test_it_reads_the_games_of_minigos_importer_and_of_its_live_writers(url, minigo, games, count):
    minigo.write(games)
    minigo.set_counter(3)
    store = open_bigtable(url)
    assert store.episode_count() == count
    rows = all_rows(store, 0, count)
    moves = [(game, move) for game, length in games.items() for move in range(length)]
    assert moves_in(store.read(rows)) == moves
    assert store.episodes_of(rows).tolist() == [game for game, _ in moves]
    assert moves_in(store.read(rows[[5, 0, 5]])) == [moves[5], moves[0], moves[5]]
    assert not any(store.losses().values())
    sample = store.read(rows[:1])[0]
    assert (sample["x"].dtype, sample["x"].tolist(), sample["outcome"]) == ("uint8", [1, 0, 1], 1)


@pytest.mark.parametrize("games", [[0], [0, 1, 2], [1, 2, 5, 6, 7], [70_000, 70_001, 99_999]])
def test_a_table_without_a_counter_ends_at_its_newest_game(url, minigo, games):
    minigo.write(dict.fromkeys(games, 1), at=LONG_AGO)
    store, stop = open_bigtable(url), games[-1] + 1
    assert store.episode_count() == open_bigtable(f"{url}?archive=true").episode_count() == stop
    minigo.write({stop: 1})
    assert store.episode_count() == stop + 1
    assert store.append({"pi": np.float32([[-1, -1]])}) == stop + 1
    moves = moves_in(store.read(all_rows(store, stop - 1, stop + 2)))
    assert moves == [(stop - 1, 0), (stop, 0), (-1, -1)]


def test_it_writes_what_minigo_would(url, minigo):
    minigo.play({1: 1})
    before = {cell[:4] for cell in minigo.dump() if cell[0] != b"table_state"}
    game = {
        "x": np.uint8([[1, 0, 1]] * 2),
        "pi": np.float32([[2, 0], [2, 1]]),
        "outcome": [1.0] * 2,
    }
    assert open_bigtable(url).append(game) == 2
    assert {cell[:4] for cell in minigo.dump()} - before == {
        (b"table_state", "metadata", b"game_counter", struct.pack(">q", 2)),
        (b"ct_0000000002_2", "metadata", b"move_count", b"2"),
        (b"g_0000000002_m_000", "metadata", b"move_count", b"2"),
        (b"g_0000000002_m_000", "metadata", b"move", b"0"),
        (b"g_0000000002_m_001", "metadata", b"move", b"1"),
        (b"g_0000000002_m_000", "tfexample", b"example", move_example(2, 0)),
        (b"g_0000000002_m_001", "tfexample", b"example", move_example(2, 1)),
    }
    with pytest.raises(DataError, match=r"'pi' holds float64.* Minigo's games .* float32"):
        open_bigtable(url).append(game | {"pi": np.zeros((2, 2))})


def test_other_features_of_an_example_are_kept(url, minigo):
    minigo.play({1: 2})
    more = example(n=[7], ids=[1, 2], q=[0.5, 0.25], name=b"sgf")
    minigo.put([(b"g_0000000001_m_000", "tfexample", b"example", more)])
    minigo.put([(b"g_0000000001_m_001", "tfexample", b"example", b"\xff\xff")])
    store = open_bigtable(url)
    rows = all_rows(store, 1, 2)
    found = {name: np.asarray(value).tolist() for name, value in store.read(rows[:1])[0].items()}
    assert found == {"n": 7, "ids": [1, 2], "q": [0.5, 0.25], "name": b"sgf"}
    with pytest.raises(DataError, match=r"g_0000000001_m_001 cannot be decoded"):
        store.read(rows)


def test_its_own_columns_come_back_with_their_types(url):
    columns = {
        "x": np.arange(6, dtype="float16").reshape(1, 2, 3),
        "big": np.uint64([2**64 - 1]),
        "small": np.int8([-3]),
        "done": np.array([True]),
        "reward": np.float32([0.1]),
        "text": np.array(["naïve"]),
    }
    open_bigtable(url).append(columns)
    store = open_bigtable(url)
    (sample,) = store.read(all_rows(store, 1, 2))
    for name, values in columns.items():
        np.testing.assert_array_equal(sample[name], values[0], strict=True)
    with pytest.raises(DataError, match="'small' holds int16, and in earlier episodes int8"):
        store.append(columns | {"small": np.int16([1])})
    assert store.episode_count() == 2


def test_tokens_are_refused_since_their_sizes_have_no_place(url):
    with pytest.raises(DataError, match="use an EpisodeLog"):
        open_bigtable(url).append({"input_ids": [[1, 2]]})


def test_writers_side_by_side_get_numbers_of_their_own(url):
    store = open_bigtable(url)
    with ThreadPoolExecutor(4) as threads:
        numbers = list(threads.map(store.append, map(episode, range(20))))
    assert store.extend(map(episode, (20, 21))) == range(21, 23)
    assert marks_of(store, 0, 23) == {n: mark for mark, n in enumerate([*numbers, 21, 22])}


def test_finish_fixes_the_count_and_stops_writers(url):
    store, other = open_bigtable(url), open_bigtable(url)
    store.append(episode(0))
    store.finish()
    assert (other.is_finished(), other.episode_count()) == (True, 2)
    with pytest.raises(StoreError, match="is finished"):
        other.append(episode(1))


def test_it_reads_only_the_counts_of_the_window_and_the_rows_asked(url, minigo, requests):
    minigo.play(dict.fromkeys([*range(1, 50), *range(5110, 5130), *range(90_000, 90_300)], 2))
    store = open_bigtable(url)
    rows = all_rows(store, 5120, 5125)
    assert store.read([]) == []
    store.read(rows[[1, 8]])
    answers = {key for _, keys in requests for key in keys}
    assert {key for key in answers if key.startswith((b"ct_", b"g_"))} == {
        *(b"ct_%010d_2" % game for game in range(5120, 5125)),
        b"g_0000005120_m_001",
        b"g_0000005124_m_000",
    }
    assert all(query.row_keys or query.row_ranges for query, _ in requests)

    requests.clear()
    assert store.episode_count() == 90_300
    assert sum(len(keys) for _, keys in requests) < 300


def test_a_large_read_is_split_into_batches(url, minigo, requests):
    minigo.play({1: 1100})  # also past the three digits of a move's key
    store = open_bigtable(url)
    rows = all_rows(store, 1, 2)[::-1]
    requests.clear()
    assert moves_in(store.read(rows)) == [(1, move) for move in reversed(range(1100))]
    sizes = [len(query.row_keys) for query, keys in requests if keys[0].startswith(b"g_")]
    assert sorted(sizes) == [76, 256, 256, 256, 256]


def test_a_row_that_no_game_has_is_an_error(url, minigo):
    minigo.play({1: 2})
    with pytest.raises(StoreError, match="no move 2 of game 1"):
        open_bigtable(url).read([100_002])


def test_the_fingerprint_follows_the_data_and_not_its_name(url, minigo):
    store = open_bigtable(url)
    fingerprint = store.fingerprint
    store.append(episode(0))
    assert open_bigtable(f"{url}-other", create=True).fingerprint != fingerprint
    copy = open_bigtable(f"{url}-copy", create=True)
    with MinigoTable(f"{url}-copy") as table:
        table.restore(minigo.dump())
    assert copy.fingerprint == fingerprint


def test_it_works_pickled_into_another_process_and_forked(url):
    store = open_bigtable(url)
    store.append(episode(2))
    script = """
import os, pickle, sys
store = pickle.load(sys.stdin.buffer)
print(store.read([100_001])[0]["move"], flush=True)
if os.fork() == 0:
    print(store.read([100_002])[0]["move"], flush=True)
    os._exit(0)
os.wait()
print(store.read([100_000])[0]["move"])
"""
    done = subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps(store), capture_output=True, timeout=60
    )
    assert done.stdout.split() == [b"1", b"2", b"0"], done.stderr


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("bigtable://project/table", "bigtable://project/instance/table"),
        ("bigtable://p/i/t?timeuot=3", "did you mean 'timeout'"),
        ("bigtable://p/i/t?emulator=x", "unknown option"),
        ("bigtable://p/i/t?timeout=0", "option timeout: input should be greater than 0"),
        ("bigtable://p/i/t?archive=maybe", "option archive"),
    ],
)
def test_a_bad_url_is_refused(bad, message):
    with pytest.raises(SettingError, match=message):
        open_bigtable(bad)


def test_a_missing_table_is_named():
    with pytest.raises(StoreError, match=r"test/local/absent does not exist.*create=True"):
        open_bigtable("bigtable://test/local/absent")


def test_a_missing_extra_is_named():
    script = "import sys, stepfeed.stores.bigtable as b; sys.modules['google'] = None; "
    script += "b.open_bigtable('bigtable://test/local/games')"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "install stepfeed's `bigtable` extra" in done.stderr


def test_the_stored_example_of_format_1_opens(url, minigo):
    minigo.restore(
        (key.encode(), family, column.encode(), bytes.fromhex(value), micros)
        for key, family, column, value, micros in json.loads(STORED.read_text())
    )
    store = open_bigtable(url)
    assert (store.is_finished(), store.episode_count()) == (True, 5)
    # Game 2 came after it was given up, and so did move 1 of game 3.
    boards = [sample["board"].tolist() for sample in store.read(all_rows(store, 0, 5))]
    assert boards == [[[1, 0]], [[1, 1]], [[3, 0]], [[3, 0]], [[4, 0]], [[4, 1]]]
    assert list(store.losses().values()) == [0, 1, 1, 1]


@pytest.mark.parametrize(("value", "message"), [(b"\2", "upgrade stepfeed"), (b"\1?", "damaged")])
def test_a_newer_or_damaged_ledger_is_refused(url, minigo, value, message):
    minigo.put([(b"stepfeed_games_9999999", "metadata", b"from_0000", value)])
    with pytest.raises(StoreError, match=message):
        open_bigtable(url).episode_count()
