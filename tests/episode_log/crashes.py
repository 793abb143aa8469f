"""Kill the writers, the compactor and the trimmer of a log, and check what is left.

python tests/episode_log/crashes.py --rounds 200    # kill -9 at random moments
python tests/episode_log/crashes.py --every-step    # and before each change to the disk
"""

import argparse
import itertools
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import filelock  # noqa: F401  (so that no child spends its short life importing)
import pyarrow  # noqa: F401

sys.path.insert(0, str(Path(__file__).parents[1]))
from episode_log.marked_episodes import episode, marks_of

from stepfeed import EpisodeLog


def fork(action, *arguments):
    if (pid := os.fork()) == 0:
        try:
            action(*arguments)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return pid


def was_killed(pid):
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, -signal.SIGKILL), f"a child failed with {code}"
    return code != 0


def write(path, first_mark, receipts):
    log = EpisodeLog(path)
    for mark in itertools.count(first_mark, 3):
        marks = range(mark, mark + (3 if mark % 4 == 0 else 1))
        numbers = log.extend(map(episode, marks))
        os.write(receipts, b"".join(b"%d %d\n" % pair for pair in zip(numbers, marks, strict=True)))


def compact(path):
    log = EpisodeLog(path)
    while True:
        log.compact()
        time.sleep(0.02)


def trim(path, limit):
    log = EpisodeLog(path)
    for before in range(log.first_episode, limit + 1, 1 + (limit - log.first_episode) // 8):
        log.trim(before)
        time.sleep(0.002)


def kill_at_random(folder, rounds, seed):
    path, dice, tally = folder / "log", random.Random(seed), Counter()
    EpisodeLog(path).append(episode(0))
    known = {0: 0}
    for turn in range(rounds):
        receipts = os.open(folder / "receipts", os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
        limit = max(len(known) - 20, 0)  # only what has been checked may be trimmed
        pids = [fork(write, path, (3 * turn + writer + 1) * 10**6, receipts) for writer in range(3)]
        pids.append(fork(trim, path, limit))
        if turn % 2:  # otherwise the writers compact by themselves
            pids.append(fork(compact, path))
        patience = time.monotonic() + 60
        while not os.fstat(receipts).st_size and time.monotonic() < patience:
            time.sleep(0.005)  # on a busy machine, the children may be slow to start
        time.sleep(dice.uniform(0, 0.25))
        for pid in dice.sample(pids, len(pids)):
            os.kill(pid, signal.SIGKILL)
            time.sleep(dice.uniform(0, 0.02))
        tally["processes killed"] += sum(map(was_killed, pids))
        os.close(receipts)

        lines = (folder / "receipts").read_text().splitlines()
        acknowledged = [tuple(map(int, line.split())) for line in lines]
        assert acknowledged, "no writer got going"
        log = EpisodeLog(path)
        first, count = log.first_episode, log.episode_count()
        found = marks_of(log, first, count)
        assert first <= limit, "more was trimmed than was asked"
        assert list(found) == list(range(first, count)), "the numbers have a gap"
        for number, mark in [*known.items(), *acknowledged]:
            assert number < first or found.get(number) == mark, f"episode {number} was lost"
        known |= found
        assert len(set(known.values())) == len(known), "an episode was written twice"
        tally["episodes acknowledged"] += len(acknowledged)
    tally["episodes written but not acknowledged"] = len(known) - 1 - tally["episodes acknowledged"]
    tally["episodes trimmed"] = EpisodeLog(path).first_episode
    tally["drafts left by the killed"] = len(list(path.glob("segments/*.draft")))
    return tally


def die_at(step, action, path):
    """Run `action`, and be killed just before its change to the disk with this number."""
    steps = itertools.count()

    def deadly(function):
        def call(*arguments, **options):
            if next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return call

    for name in ("fsync", "link", "replace", "unlink"):
        setattr(os, name, deadly(getattr(os, name)))
    action(EpisodeLog(path))


def kill_at_every_step(folder):
    original = EpisodeLog(folder / "original")
    for first in range(0, 12, 3):
        original.extend(map(episode, range(first, first + 3)))
    # Each action, with the episodes [first, stop) that the log may hold if it is cut short.
    actions = {
        "extend": (lambda log: log.extend([episode(12), episode(13)]), [(0, 12), (0, 14)]),
        "compact": (lambda log: log.compact(), [(0, 12)]),
        "trim": (lambda log: log.trim(4), [(0, 12), (4, 12)]),
    }
    tally = Counter()
    for name, (action, outcomes) in actions.items():
        for step in itertools.count():
            path = shutil.copytree(original.path, folder / f"{name}-{step}")
            killed = was_killed(fork(die_at, step, action, path))
            log = EpisodeLog(path)
            first, stop = log.first_episode, log.episode_count()
            assert (first, stop) in (outcomes if killed else outcomes[-1:]), (name, step)
            assert log.append(episode(stop)) == stop
            log.compact()
            assert marks_of(log, first, stop + 1) == {n: n for n in range(first, stop + 1)}
            assert len(list(path.glob("segments/*.arrow"))) == 1, "a dead segment was kept"
            if not killed:
                break
            tally[f"deaths in {name}"] += 1
    return tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--every-step", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.every_step:
            counts = kill_at_every_step(Path(scratch))
        else:
            counts = kill_at_random(Path(scratch), options.rounds, options.seed)
    for what, number in counts.items():
        print(f"{what}: {number}")
    print("no episode was lost or torn")
