"""Episodes whose every value follows from one number, so that any damage shows.

As a script, it is a live writer: marked_episodes.py STORE FIRST_MARK COUNT PAUSE
"""

import sys
import time

import numpy as np


def episode(mark):
    length = 1 + mark % 7
    return {
        "mark": np.full(length, mark, np.int64),
        "move": np.arange(length),
        "board": ((mark + np.arange(length * 64)) % 251).astype(np.uint8).reshape(length, 8, 8),
        "history": [np.arange(move + 1) + mark for move in range(length)],
    }


def is_intact(sample):
    whole, move = episode(int(sample["mark"])), int(sample["move"])
    return sample.keys() == whole.keys() and all(
        np.array_equal(sample[name], whole[name][move]) for name in whole
    )


def marks_of(store, first, stop):
    """Return the mark of each episode in [first, stop), all of which must be whole."""
    listed = store.episode_rows(first, stop)
    rows = np.array(listed) if isinstance(listed, range) else listed[np.arange(len(listed))]
    found = {}
    for number, sample in zip(store.episodes_of(rows).tolist(), store.read(rows), strict=True):
        assert is_intact(sample), f"episode {number} is torn"
        found.setdefault(number, []).append((int(sample["mark"]), int(sample["move"])))
    for number, samples in found.items():
        mark = samples[0][0]
        assert samples == [(mark, move) for move in range(1 + mark % 7)], f"{number} is torn"
    return {number: samples[0][0] for number, samples in found.items()}


if __name__ == "__main__":
    from stepfeed.stores.bigtable import open_bigtable
    from stepfeed.stores.episode_log import EpisodeLog

    place, first_mark, count, pause = sys.argv[1:]
    store = open_bigtable(place) if "://" in place else EpisodeLog(place)
    print("ready", flush=True)
    for mark in range(int(first_mark), int(first_mark) + int(count)):
        print(store.append(episode(mark)), mark)
        time.sleep(float(pause))
