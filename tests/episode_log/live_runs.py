"""Runs of a feed over a growing store, which read the same for every kind of store."""

import subprocess
import sys

import numpy as np
from episode_log import marked_episodes
from episode_log.marked_episodes import episode, is_intact

import stepfeed as sf


def recipe_of(data, steps=None, **window):
    source = sf.Source(data, window=sf.Window(timeout=120, **window))
    return sf.Recipe(sources={"games": source}, steps=steps, samples_per_step=6)


def feed_of(recipe, **options):
    return sf.Feed(recipe, collate=list, **options)


def record(step):
    """Return a step's window, its samples, and what this rank read for them, which is whole."""
    read = []
    for batch in step.batches:
        if not batch.filler:
            assert all(map(is_intact, batch.data))
            pairs = zip(batch.samples, batch.data, strict=True)
            read += [(name.row, int(sample["mark"]), int(sample["move"])) for name, sample in pairs]
    window = step.windows["games"]
    return (window.index, window.start, window.stop), list(step.samples), sorted(read)


def record_ranks(recipe, ranks, workers=0):
    """Run ranks in lock-step. Return their steps as one rank would record them."""
    feeds = [feed_of(recipe, dp_rank=rank, dp_size=ranks, workers=workers) for rank in range(ranks)]
    steps = []
    for shares in zip(*feeds, strict=True):
        windows, samples, reads = zip(*map(record, shares), strict=True)
        assert windows.count(windows[0]) == samples.count(samples[0]) == ranks
        steps.append((windows[0], samples[0], sorted(row for read in reads for row in read)))
    return steps


def check_a_live_run_replays(place, journal):
    """Train on 2 ranks while 2 processes write, with fixed windows and with `latest`."""
    shape = {"episodes": 10, "stride": 2, "samples": 9, "count": 8}
    recipes = [recipe_of(place, **shape), recipe_of(place, **shape, latest=True, journal=journal)]
    command = [sys.executable, marked_episodes.__file__, place]
    writers = [
        subprocess.Popen([*command, f"{first}", "100000", "0.05"], stdout=subprocess.DEVNULL)
        for first in (0, 10**6)
    ]
    try:
        live = [record_ranks(recipe, ranks=2, workers=1) for recipe in recipes]
    finally:
        for writer in writers:
            writer.kill()
            writer.wait()
    assert [record_ranks(recipe, ranks=3) for recipe in recipes] == live
    assert [[record(step) for step in feed_of(recipe)] for recipe in recipes] == live

    fixed, latest = ([stop for (_, _, stop), _, _ in steps] for steps in live)
    assert (len(fixed), len(latest)) == (12, 12)
    assert sorted(set(fixed)) == list(range(10, 25, 2))
    assert latest[0] >= fixed[-1]
    assert np.diff(sorted(set(latest))).min() >= 2


def check_playing_and_training_take_turns(store, workers):
    """Each window's episodes are played only once the last window has been trained on."""
    steps = iter(feed_of(recipe_of(store, episodes=4, stride=4, samples=12), workers=workers))
    for turn in range(4):
        store.extend(map(episode, range(4 * turn, 4 * turn + 4)))
        windows = [record(next(steps))[0] for _ in range(2)]
        assert windows == [(turn, 4 * turn, 4 * turn + 4)] * 2
    store.finish()
    assert list(steps) == []
