"""Whatever writers do, and whenever, all readers get the same."""

import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Timer

import pytest
from bigtable.minigo_table import LONG_AGO, all_rows, moves_in

from stepfeed.errors import SettingError, StoreError
from stepfeed.stores.bigtable import ledger, open_bigtable, writing
from stepfeed.stores.bigtable.table import Table


def window(store, first, stop):
    return moves_in(store.read(all_rows(store, first, stop)))


def lost(store):
    return {kind: count for kind, count in store.losses().items() if count}


def before_next_write_once(monkeypatch, action):
    """Let something happen between a reader's look and its verdict."""
    write_once = Table.write_once

    def overtaken(*arguments, **options):
        monkeypatch.setattr(Table, "write_once", write_once)
        action()
        write_once(*arguments, **options)

    monkeypatch.setattr(Table, "write_once", overtaken)


def test_a_game_that_is_on_its_way_is_waited_for(url, minigo):
    minigo.play({1: 1, 3: 1}, at=time.time())
    store = open_bigtable(f"{url}?grace=600")
    assert store.episode_count() == 2
    minigo.write({2: 1})
    assert store.episode_count() == 4


def test_a_large_import_is_waited_for(url, minigo):
    minigo.write({0: 1, 1: 1})
    minigo.set_counter(5000)
    assert open_bigtable(f"{url}?grace=600").episode_count() == 2


def test_a_writer_that_claimed_many_games_is_waited_for_while_they_arrive(url, minigo):
    minigo.set_counter(1000, at=LONG_AGO)
    minigo.write({1: 1}, at=time.time())
    store = open_bigtable(f"{url}?grace=600")
    assert store.episode_count() == 2
    minigo.write({2: 1})
    minigo.play(dict.fromkeys(range(1001, 1600), 1))  # other writers pass it
    assert store.episode_count() == 3


def test_a_slow_import_is_waited_for_while_any_of_its_games_arrive(url, minigo):
    minigo.set_counter(1000, at=LONG_AGO)
    minigo.write({0: 1, 1: 1}, at=LONG_AGO + 1)
    minigo.write({500: 1}, at=time.time())  # by another of the importer's processes
    assert open_bigtable(f"{url}?grace=600").episode_count() == 2
    assert open_bigtable(f"{url}?grace=0").episode_count() == 1000


def test_a_table_that_exists_is_not_created_again(url, monkeypatch):
    calls = []
    monkeypatch.setattr(Table, "create", lambda *arguments: calls.append(arguments))
    assert open_bigtable(url, create=True).episode_count() == 0
    assert calls == []


def test_the_client_is_closed_at_exit_and_never_waits_to_warm_up(url):
    code = f"""
import atexit
atexit.register(lambda: print(client._is_closed.is_set()))  # the first in runs last
from stepfeed.stores.bigtable import open_bigtable
client = open_bigtable({url!r})._table._connection().table.client
print(client._ping_and_warm_instances(("projects/test/instances/local", None)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\nTrue\n"


def test_a_long_extend_shows_its_games_as_it_goes(url, monkeypatch):
    monkeypatch.setattr(writing, "_MOVES_AT_ONCE", 2)
    store, write, seen = open_bigtable(f"{url}?grace=600"), Table.write, []

    def watched(*arguments):
        write(*arguments)
        seen.append(store.episode_count())

    monkeypatch.setattr(Table, "write", watched)
    store.extend([{"outcome": [1.0]}] * 5)
    assert seen[1::2] == [3, 5, 6]


def test_a_gap_of_any_size_costs_no_more_than_its_ends(url, minigo):
    minigo.play({1: 1, 9 * 10**9: 1}, at=time.time())
    assert open_bigtable(f"{url}?grace=600").episode_count() == 2
    assert open_bigtable(f"{url}?grace=0").episode_count() == 9 * 10**9 + 1


def test_an_old_gap_is_not_waited_for(url, minigo):
    minigo.play({1: 1, 3: 1})
    minigo.set_counter(6)
    assert open_bigtable(f"{url}?grace=600").episode_count() == 4
    minigo.set_counter(6, at=LONG_AGO)
    assert open_bigtable(f"{url}?grace=600").episode_count() == 6


def test_a_writers_clock_that_runs_ahead_does_not_hold_a_reader_for_ever(url, minigo):
    minigo.play({1: 1, 3: 1}, at=time.time() + 3600)
    store = open_bigtable(f"{url}?grace=0.1")
    assert store.episode_count() == 2
    time.sleep(0.11)
    assert store.episode_count() == 4


def test_a_game_that_was_given_up_stays_out_and_is_counted(url, minigo):
    minigo.play({1: 1, 4: 1})
    minigo.write({3: 2}, counted=False)  # its writer died before the count
    store = open_bigtable(url)
    assert window(store, 0, 5) == [(1, 0), (4, 0)]
    assert lost(store) == {"missing_games": 2}
    minigo.write({2: 3})
    for reader in (store, open_bigtable(url)):
        assert window(reader, 1, 5) == [(1, 0), (4, 0)]
        assert lost(reader) == {"missing_games": 1, "late_games": 1}


def test_of_two_readers_who_saw_different_games_the_first_wins(url, minigo, monkeypatch):
    minigo.play({1: 1, 3: 1, 5: 1})
    theirs = []

    def other_rank():
        minigo.write({2: 1})
        theirs.extend(window(open_bigtable(url), 0, 4))

    before_next_write_once(monkeypatch, other_rank)
    assert window(open_bigtable(url), 0, 6) == [*theirs, (5, 0)] == [(1, 0), (2, 0), (3, 0), (5, 0)]


def test_readers_racing_late_writers_agree_across_blocks(url, minigo, monkeypatch):
    monkeypatch.setattr(ledger, "BLOCK", 16)
    minigo.play({game: 1 + game % 3 for game in range(2, 101, 2)})

    def slide(stride):
        store = open_bigtable(url)
        stops = range(20, 102, stride)
        return {stop: all_rows(store, stop - 20, stop).tolist() for stop in stops}

    with ThreadPoolExecutor(4) as threads:
        runs = threads.map(slide, (7, 9, 40))
        for game in range(99, 0, -2):
            minigo.write({game: 1})
    replay = all_rows(open_bigtable(url), 0, 101).tolist()
    assert {game * 100_000 for game in range(2, 101, 2)} <= set(replay)
    for run in runs:
        for stop, rows in run.items():
            assert rows == [row for row in replay if stop - 20 <= row // 100_000 < stop]


def test_a_hole_gets_the_same_stand_in_for_ever_and_is_counted(url, minigo):
    minigo.play({1: 4}, without=[0, 2])
    store = open_bigtable(url)
    moves = window(store, 1, 2)
    assert (moves[1], moves[3], len(moves), set(moves)) == ((1, 1), (1, 3), 4, {(1, 1), (1, 3)})
    assert lost(store) == {"partial_games": 1, "replaced_moves": 2}
    minigo.write({1: 4}, counted=False)
    other = open_bigtable(url)
    other.episode_rows(1, 2)
    assert lost(other) == lost(store)
    assert window(other, 1, 2) == moves


def test_a_game_with_only_its_count_is_stood_in_for_by_a_neighbour(url, minigo):
    minigo.write({1: 1}, at=LONG_AGO)
    minigo.play({2: 2, 50: 1}, without=[0, 1])
    store = open_bigtable(url)
    assert window(store, 2, 3) == [(1, 0), (1, 0)]
    with pytest.raises(StoreError, match="count for game 50, but no move"):
        window(store, 50, 51)


def test_a_move_that_is_on_its_way_is_waited_for(url, minigo):
    minigo.play({1: 2}, without=[1], at=time.time())
    store = open_bigtable(f"{url}?grace=600")
    Timer(0.3, lambda: minigo.write({1: 2}, counted=False)).start()
    assert window(store, 1, 2) == [(1, 0), (1, 1)]
    assert lost(store) == {}


def test_a_move_that_comes_just_before_its_stand_in_is_used(url, minigo, monkeypatch):
    minigo.play({1: 2}, without=[1])
    store = open_bigtable(url)
    rows = all_rows(store, 1, 2)
    before_next_write_once(monkeypatch, lambda: minigo.write({1: 2}, counted=False))
    assert moves_in(store.read(rows)) == [(1, 0), (1, 1)]
    assert lost(store) == {}


def test_an_archive_is_read_without_a_write(url, minigo):
    minigo.write({1: 1})
    minigo.play({3: 2}, without=[0], at=time.time())
    before, store = minigo.dump(), open_bigtable(f"{url}?archive=true&grace=600")
    assert (store.is_finished(), store.episode_count()) == (True, 4)
    assert store.fingerprint
    assert window(store, 0, 4) == [(1, 0), (3, 1), (3, 1)]
    assert lost(store) == {"missing_games": 1, "partial_games": 1, "replaced_moves": 1}
    with pytest.raises(StoreError, match="open as an archive"):
        store.append({"outcome": [1.0]})
    assert minigo.dump() == before


@pytest.fixture
def rolled_back(url, minigo, monkeypatch):
    """A store that used games 1 to 40, and the rows of those; the table is now back at 10."""
    monkeypatch.setattr(ledger, "BLOCK", 8)
    minigo.play(dict.fromkeys(range(1, 41), 2))
    store = open_bigtable(url)
    rows = all_rows(store, 0, store.episode_count())
    minigo.roll_back(10, 40)
    return store, rows


def test_a_rollback_is_noticed_by_a_run_and_by_a_new_process(url, rolled_back):
    store, rows = rolled_back
    for ask in (store.episode_count, open_bigtable(url).episode_count):
        with pytest.raises(StoreError, match=r"rolled back .* counter fell from 40 to 10"):
            ask()
    with pytest.raises(StoreError, match=r"rolled back .* game 10 is gone"):
        store.read(rows)


@pytest.mark.parametrize("regrown_to", [10, 20, 60])
def test_a_rollback_is_noticed_after_regrowth_and_can_be_accepted(
    url, minigo, rolled_back, regrown_to
):
    _, rows = rolled_back
    if regrown_to > 10:
        minigo.play(dict.fromkeys(range(11, regrown_to + 1), 2), at=LONG_AGO + 1)
    store = open_bigtable(url)
    with pytest.raises(StoreError, match=r"rolled back.*accept_rollback"):
        store.episode_rows(5, 11)
    assert store.accept_rollback() == 10
    for reader in (store, open_bigtable(url)):
        assert all_rows(reader, 0, 10).tolist() == rows[:18].tolist()
        assert len(window(reader, 10, regrown_to + 1)) == 2 * (regrown_to - 10)


def test_a_game_that_its_writer_sends_again_is_no_rollback(url, minigo):
    minigo.write({1: 1, 2: 1}, at=LONG_AGO)
    minigo.play({3: 3}, without=[1, 2])
    store = open_bigtable(f"{url}?grace=0")
    rows = all_rows(store, 0, 4)
    moves = moves_in(store.read(rows[:4]))
    minigo.write({3: 3}, without=[2])
    assert window(open_bigtable(f"{url}?grace=0"), 0, 4)[:4] == moves


def test_deleting_old_games_is_no_rollback(url, minigo, monkeypatch):
    monkeypatch.setattr(ledger, "BLOCK", 8)
    minigo.play(dict.fromkeys(range(1, 15), 1))
    store = open_bigtable(url)
    store.episode_rows(0, 15)
    minigo.delete(key % game for game in range(10) for key in (b"ct_%010d_1", b"g_%010d_m_000"))
    assert window(store, 10, 15) == [(game, 0) for game in range(10, 15)]
    with pytest.raises(StoreError, match=r"game 9 .* was deleted.* start to 10"):
        window(store, 9, 15)
    minigo.roll_back(13, 14)
    assert store.accept_rollback() == 13


def test_accepting_no_rollback_forgets_nothing(url, minigo):
    minigo.play({1: 1, 3: 1})
    store = open_bigtable(url)
    moves = window(store, 0, 4)
    minigo.write({2: 1})
    assert store.accept_rollback() == 4
    assert window(store, 0, 4) == moves


def test_the_watermark_holds_new_games_back_but_no_replay(url, minigo, caplog):
    minigo.play({1: 1, 2: 1})
    store = open_bigtable(url)
    store.episode_rows(0, store.episode_count())
    assert store.require_fresh_games(3) == open_bigtable(url).watermark == 5
    cell = (b"table_state", "metadata", b"wait_for_game_number", struct.pack(">q", 5))
    assert cell in [cell[:4] for cell in minigo.dump()]

    minigo.play({3: 1, 4: 1})
    assert store.episode_count() == open_bigtable(url).episode_count() == 3
    assert "now 4, reaches the watermark of 5" in caplog.text
    minigo.play({5: 1})
    assert store.episode_count() == 6
    with pytest.raises(SettingError, match="whole number"):
        store.require_fresh_games(-1)
