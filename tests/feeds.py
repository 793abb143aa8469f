"""Small stores and checks that tests of the order share."""

import json
from itertools import count, islice

import numpy as np

import stepfeed as sf
from stepfeed.recipe.tree import leaves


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


def steered(feed, set_weights, first=0):
    """Yield a feed's steps from `first` on, and set weights just before those that are named."""
    steps = iter(feed)
    for index in count(first):
        feed.set_weights((set_weights or {}).get(index, {}))
        if (step := next(steps, None)) is None:
            return
        yield step


def assert_resumes_at_every_step(recipe, count=None, workers=0, set_weights=None):
    """Interrupt a run at each step, and go on under other layouts, ranks and workers."""

    def facts(step):
        shares = {key: value for key, value in step.metrics.items() if "share" in key}
        return step.index, step.lr, list(step.samples), shares, step.state

    must_pack = any(source.separate_documents for source in leaves(recipe).values())
    feed = sf.Feed(recipe, sf.Layout(4096, packed=must_pack), dp_rank=3, dp_size=4, workers=workers)
    states, steps = [feed.state_dict()], []
    for step in islice(steered(feed, set_weights), count):
        assert feed.state_dict() == step.state
        states.append(through_json(step.state))
        steps.append(facts(step))
    assert steps
    for done, state in enumerate(states):
        layout, own_workers = sf.Layout(1024, packed=True), workers and done % 3
        resumed = sf.Feed(recipe, layout, dp_rank=done % 3, dp_size=3, workers=own_workers)
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        rest = islice(steered(resumed, set_weights, done), None if count is None else count - done)
        assert list(map(facts, rest)) == steps[done:]
        assert resumed.state_dict() == feed.state_dict()
