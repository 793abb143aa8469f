"""Sliding windows over an EpisodeLog: the first step, a slide, and reads at random.

python benchmarks/window_log.py
"""

import argparse
import itertools
import random
import sqlite3
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import stepfeed as sf

BATCH = 256


def best_of(rounds, **actions):
    """Return the least CPU seconds of each action. They take turns, so noise hits all alike."""
    best = dict.fromkeys(actions, float("inf"))
    for _, (name, action) in itertools.product(range(rounds), actions.items()):
        began = time.process_time()
        action()
        best[name] = min(best[name], time.process_time() - began)
    return best


def fill(log, episodes):
    lengths = np.random.default_rng(0).integers(10, 31, episodes)
    boards = np.zeros((30, 9), np.int8)
    for part in np.array_split(lengths, max(episodes // 5000, 1)):
        log.extend({"board": boards[:length]} for length in part)
    return lengths


def windows(folder, episodes):
    lengths = fill(sf.EpisodeLog(folder), episodes)
    reach, many = episodes * 4 // 5, episodes // 5

    def steps(count, samples=100 * BATCH):
        window = sf.Window(episodes=reach, stride=1, samples=samples, count=count)
        source = sf.Source(folder, window=window)
        return iter(sf.Feed(sf.Recipe(sources={"games": source}, samples_per_step=BATCH)))

    def shuffle_keys():
        games = enumerate(lengths[:reach].tolist())
        random.shuffle([(game, move) for game, length in games for move in range(length)])

    held = int(lengths[:reach].sum())
    first = best_of(100, few=lambda: next(steps(3)), many=lambda: next(steps(many)))
    keys = best_of(1, keys=shuffle_keys)["keys"]
    numbers = best_of(3, numbers=lambda: np.random.default_rng(0).permutation(held))["numbers"]
    print(f"A window of {reach:,} of {episodes:,} episodes, which holds {held:,} samples:\n")
    print("| before the first step | ms | ratio |\n| --- | --- | --- |")
    for what, seconds in {
        "stepfeed, 3 windows": first["few"],
        f"stepfeed, {many:,} windows": first["many"],
        "listing and shuffling one window's keys": keys,
        "only a NumPy permutation of one window's row numbers": numbers,
    }.items():
        print(f"| {what} | {seconds * 1e3:,.1f} | {seconds / first['few']:,.2f} |")

    still, sliding = steps(1, samples=10**9), steps(many, samples=BATCH)
    took = best_of(
        20,
        still=lambda: list(itertools.islice(still, 20)),
        sliding=lambda: list(itertools.islice(sliding, 20)),
    )
    print(f"\n| a step of {BATCH} samples | ms |\n| --- | --- |")
    print(f"| within a window | {took['still'] * 50:.2f} |")
    print(f"| with a slide before it | {took['sliding'] * 50:.2f} |")
    print(f"| so a slide costs | {(took['sliding'] - took['still']) * 50:.2f} |")


def reads(folder, count):
    dice = np.random.default_rng(0)
    boards, outcomes = dice.integers(0, 256, (count, 1024), np.uint8), dice.random(count)
    log = sf.EpisodeLog(folder / "log")
    for first in range(0, count, 2000):
        games = (slice(at, at + 100) for at in range(first, min(first + 2000, count), 100))
        log.extend({"x": boards[game], "outcome": outcomes[game]} for game in games)
    database = sqlite3.connect(folder / "rows.sqlite")
    database.execute("PRAGMA mmap_size = 2000000000")
    database.execute("CREATE TABLE moves (id INTEGER PRIMARY KEY, x BLOB, outcome REAL)")
    records = zip(range(count), map(bytes, boards), outcomes.tolist(), strict=True)
    with database:
        database.executemany("INSERT INTO moves VALUES (?, ?, ?)", records)

    def from_sqlite(rows):
        rows = rows.tolist()
        query = f"SELECT * FROM moves WHERE id IN ({','.join('?' * len(rows))})"
        found = {
            row: {"x": np.frombuffer(board, np.uint8), "outcome": outcome}
            for row, board, outcome in database.execute(query, rows)
        }
        return [found[row] for row in rows]

    probe = dice.integers(0, count, 100)
    np.testing.assert_equal(log.read(probe), from_sqlite(probe))
    print(f"\n| random reads of {count:,} rows of 1 KB | log, rows/s | SQLite, rows/s | ratio |")
    print("| --- | --- | --- | --- |")
    total = 16_384

    def read_some(read, batch):
        for rows in dice.integers(0, count, (total // batch, batch)):
            read(rows)

    for batch in (256, 1024, 4096):
        took = best_of(
            30,
            log=partial(read_some, log.read, batch),
            sqlite=partial(read_some, from_sqlite, batch),
        )
        ours, theirs = (total / seconds for seconds in took.values())
        print(f"| {batch:,} at a time | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--episodes", type=int, default=500_000)
    parser.add_argument("--rows", type=int, default=200_000, help="for the random reads")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        windows(Path(scratch, "windows"), options.episodes)
        reads(Path(scratch), options.rows)
