"""Small stores and checks that tests of the order share."""

import json
from itertools import islice

import numpy as np

import stepfeed as sf


class Sized:
    """A store of plain row numbers with given sizes, which remembers what was read."""

    def __init__(self, sizes, fingerprint="sized"):
        self.sizes = np.asarray(sizes)
        self.fingerprint = fingerprint
        self.reads = []

    def __len__(self):
        return len(self.sizes)

    def read(self, rows):
        self.reads += rows.tolist()
        return [np.full(int(self.sizes[row]), row) for row in rows]

    def targets(self, rows, starts, stops):
        return np.maximum(stops - starts - 1, 0)


class Games(Sized):
    """A growing store whose episodes have given numbers of rows."""

    def __init__(self, moves=(), finished=False, size=lambda row: 1):
        super().__init__(np.empty(0, int), "games")
        self.firsts, self.finished, self._size = [0], finished, size
        self.play(*moves)

    def play(self, *moves):
        firsts = [*self.firsts, *(self.firsts[-1] + np.cumsum(moves, dtype=int)).tolist()]
        self.sizes = np.array([self._size(row) for row in range(firsts[-1])], int)
        self.firsts = firsts

    def __len__(self):
        return self.firsts[-1]

    def is_finished(self):
        return self.finished

    def episode_count(self):
        return len(self.firsts) - 1

    def episode_rows(self, first, stop):
        return range(self.firsts[first], self.firsts[stop])

    def episodes_of(self, rows):
        return np.searchsorted(self.firsts, rows, side="right") - 1


def ids(steps, count=None):
    """Return the samples of each step as plain tuples."""
    return [[tuple(sample) for sample in step.samples] for step in islice(steps, count)]


def ids_of(recipe, count=None, **options):
    return ids(sf.Feed(recipe, **options), count)


def through_json(state):
    return json.loads(json.dumps(state, allow_nan=False))


def assert_resumes_at_every_step(recipe, count=None, workers=0):
    """Interrupt a run at each step, and go on under another layout and number of ranks."""
    feed = sf.Feed(recipe, sf.Layout(4096), dp_rank=3, dp_size=4, workers=workers)
    states, steps = [feed.state_dict()], []
    for step in islice(feed, count):
        assert feed.state_dict() == step.state
        states.append(through_json(step.state))
        steps.append((step.index, step.lr, list(step.samples)))
    assert steps
    for done, state in enumerate(states):
        resumed = sf.Feed(recipe, sf.Layout(1024, packed=True), dp_rank=done % 3, dp_size=3)
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        rest = islice(resumed, None if count is None else count - done)
        assert [(step.index, step.lr, list(step.samples)) for step in rest] == steps[done:]
        assert resumed.state_dict() == states[-1]
