from itertools import count, cycle, islice

import numpy as np
import pytest
from feeds import through_json

import stepfeed as sf


class Counter:
    """A stream with a state."""

    def __init__(self, size, stop):
        self.size, self.stop, self.given = size, stop, 0

    def __iter__(self):
        while self.given < self.stop:
            self.given += 1
            yield [self.given] * self.size

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


def counters():
    return {"a": Counter(1, 30), "b": Counter(7, 4), "c": Counter(3, 9)}


@pytest.mark.parametrize(("rule", "within"), [("exact", 100), ("sampled", 600)])
def test_sizes_follow_the_weights(rule, within):
    streams = {"a": cycle(["x" * 10]), "b": cycle(["x" * 100, "x"])}
    tokens = {"a": 0, "b": 0}
    for name, sample in islice(sf.interleave(streams, weights={"a": 1, "b": 3}, rule=rule), 3000):
        tokens[name] += len(sample)
        assert abs(tokens["a"] - sum(tokens.values()) / 4) <= within


def test_sizes_may_be_fractions():
    blend = sf.interleave({"a": cycle([0.01]), "b": cycle([np.float32(0.25)])}, size=float)
    assert sum(name == "b" for name, _ in islice(blend, 2600)) == 100


@pytest.mark.parametrize("rule", ["exact", "sampled"])
def test_takes_no_sample_ahead_and_loses_none(rule):
    streams, seen = counters(), 0
    for seen, _ in enumerate(sf.interleave(streams, rule=rule), 1):
        assert sum(stream.given for stream in streams.values()) == seen
    assert seen == 43


@pytest.mark.parametrize("rule", ["exact", "sampled"])
def test_resumes_at_every_sample(rule):
    whole = list(sf.interleave(counters(), rule=rule, seed=3))
    for done in range(len(whole) + 1):
        first, second = (sf.interleave(counters(), rule=rule, seed=3) for _ in range(2))
        head = list(islice(first, done))
        second.load_state_dict(through_json(first.state_dict()))
        assert head + list(second) == whole


def test_says_when_a_stream_cannot_be_put_back(caplog):
    first, second = (sf.interleave({"a": count()}, size=lambda _: 1) for _ in range(2))
    next(first)
    second.load_state_dict(first.state_dict())
    assert "'a' has no state of its own" in caplog.text


def test_the_order_of_the_streams_does_not_matter():
    backwards = dict(reversed(counters().items()))
    assert list(sf.interleave(backwards)) == list(sf.interleave(counters()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"aa": 1}}, "did you mean 'a'"),
        ({"weights": {}}, "weight of 'a'"),
        ({"weights": {"a": 0}}, "no stream has a weight"),
        ({"weights": {"a": float("nan")}}, "finite"),
        ({"rule": "sample"}, "did you mean 'sampled'"),
        ({"alpha": -1}, "alpha"),
        ({"size": lambda _: -1}, "stream 'a', sample 0 has size -1"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(sf.StepfeedError, match=message):
        list(sf.interleave({"a": ["x"]}, **options))
