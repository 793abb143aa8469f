import errno
import fcntl
import itertools
import os
import resource
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from episode_log.marked_episodes import episode, marks_of

from stepfeed import EpisodeLog, Feed, Recipe, Source, Window
from stepfeed.errors import StoreError
from stepfeed.storage import drafts
from stepfeed.stores.episode_log import upkeep


def crashes(*options):
    command = [sys.executable, str(Path(__file__).with_name("crashes.py")), *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = (line.split(": ") for line in done.stdout.splitlines()[:-1])
    return {what: int(number) for what, number in lines}


def test_kill_9_at_random_moments_loses_nothing():
    assert crashes("--rounds", "6")["processes killed"] >= 18


def test_kill_9_before_every_change_to_the_disk_loses_nothing():
    deaths = crashes("--every-step")
    assert len(deaths) == 3
    assert min(deaths.values()) >= 4


def test_an_append_is_synced_before_it_is_named_and_before_it_returns(tmp_path, monkeypatch):
    log, calls = EpisodeLog(tmp_path), []
    log.append(episode(0))
    fsync, link = os.fsync, os.link
    monkeypatch.setattr(os, "fsync", lambda fd: (calls.append(os.fstat(fd).st_ino), fsync(fd)))
    monkeypatch.setattr(os, "link", lambda *paths: (calls.append("link"), link(*paths)))
    log.append(episode(1))
    newest = max(tmp_path.glob("segments/*.arrow"))
    assert calls == [newest.stat().st_ino, "link", newest.parent.stat().st_ino]


@contextmanager
def files_limited_to(size):
    """The system itself then fails a write part-way, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("room", [0, 100, 1500])
def test_a_full_disk_is_a_clear_error_and_the_log_still_opens(tmp_path, room):
    log = EpisodeLog(tmp_path)
    for mark in range(3):
        log.append(episode(mark))
    for action in (lambda: log.append(episode(6)), log.compact):
        with pytest.raises(StoreError, match="free some disk space"), files_limited_to(room):
            action()
    assert not list(tmp_path.glob("segments/*.draft"))
    assert log.append(episode(3)) == 3
    assert marks_of(EpisodeLog(tmp_path), 0, 4) == {mark: mark for mark in range(4)}


def test_no_space_at_any_sync_of_a_compaction_leaves_the_append_standing(tmp_path, monkeypatch):
    monkeypatch.setattr(upkeep, "LONGEST_TAIL", 2)
    fsync = os.fsync
    for failing in range(2, 6):  # the first two are the append's own
        log, calls = EpisodeLog(tmp_path / str(failing)), itertools.count()
        log.extend([episode(0)]), log.extend([episode(1)])

        def sync(descriptor, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            fsync(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", sync)
            assert log.append(episode(2)) == 2
        assert next(calls) > failing
        assert marks_of(EpisodeLog(log.path), 0, 3) == {0: 0, 1: 1, 2: 2}


def test_a_dead_writers_draft_is_cleared_up_and_a_live_ones_is_not(tmp_path):
    log = EpisodeLog(tmp_path)
    dead, live = (tmp_path / "segments" / f"{name}.draft" for name in ("dead", "live"))
    dead.touch(), live.touch()
    os.utime(dead, (0, 0))
    log.compact()
    assert (dead.exists(), live.exists()) == (False, True)


def fail_with(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("code", [errno.EPERM, errno.ENOTSUP, errno.ENOSYS])
def test_a_file_system_without_hard_links_is_named_as_the_cause(tmp_path, monkeypatch, code):
    log = EpisodeLog(tmp_path / "log")
    log.append(episode(0))
    window = Window(episodes=1, latest=True, journal=tmp_path / "journal")
    feed = Feed(Recipe(sources={"games": Source(log, window=window)}, samples_per_step=1))
    with monkeypatch.context() as patch:
        patch.setattr(os, "link", fail_with(code))
        with pytest.raises(StoreError, match=r"new, since .* no hard links"):
            EpisodeLog(tmp_path / "new")
        with pytest.raises(StoreError, match=r"segments, since .* no hard links"):
            log.append(episode(1))
        with pytest.raises(StoreError, match=r"journal, since .* no hard links"):
            next(iter(feed))
    assert not list(tmp_path.rglob("*.draft"))
    assert log.append(episode(1)) == 1


def test_a_file_system_without_locks_is_named_as_the_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", fail_with(errno.ENOLCK))
    with pytest.raises(StoreError, match="with file locks"):
        EpisodeLog(tmp_path).append(episode(0))


def test_the_windows_way_syncs_only_files_that_are_open_for_writing(tmp_path, monkeypatch):
    modes = []
    monkeypatch.setattr(drafts, "_IS_WINDOWS", True)
    monkeypatch.setattr(os, "fsync", lambda file: modes.append(fcntl.fcntl(file, fcntl.F_GETFL)))
    (tmp_path / "file").write_text("kept")
    drafts.sync(tmp_path / "file")
    drafts.sync(tmp_path)
    assert [mode & os.O_ACCMODE for mode in modes] == [os.O_RDWR]
    assert (tmp_path / "file").read_text() == "kept"
