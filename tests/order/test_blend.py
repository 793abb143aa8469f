from collections import Counter

import numpy as np
import pytest
from feeds import Sized, assert_resumes_at_every_step, ids_of
from hypothesis import given, settings
from hypothesis import strategies as st

import stepfeed as sf
from stepfeed._seal import seal
from stepfeed.order import state
from stepfeed.order.order import Order
from stepfeed.schedules import on_tokens, piecewise


def worst_drift(order, place=None):
    """Return how far any source ever is from its share, in tokens."""
    owed, worst = np.zeros(len(order.names)), 0
    for cut in order.replay(place or order.start):
        sizes, sources = cut.samples.sizes, cut.samples.sources
        for first in range(0, len(sizes), 1000):
            part = slice(first, first + 1000)
            given = sources[part, None] == np.arange(len(owed))
            drift = owed + np.cumsum(sizes[part, None] * (cut.target_shares - given), axis=0)
            owed, worst = drift[-1], max(worst, np.abs(drift).max())
    return worst


def random_sources(seed, count, longest, weight=lambda random: 10 ** random.uniform(-9, 0)):
    random = np.random.default_rng(seed)
    return {
        f"s{number}": sf.Source(
            Sized([*random.integers(0, top + 1, 20) * (random.random(20) > 0.2), top]),
            weight=weight(random),
        )
        for number, top in enumerate([longest, *random.integers(1, longest + 1, count - 1)])
    }


def tokens_by_source(steps):
    tokens = Counter()
    for name, _, start, stop, _ in (sample for step in steps for sample in step):
        tokens[name] += stop - start
    return tokens


@given(st.integers(0, 99), st.integers(1, 30), st.sampled_from([1, 7, 500, 10**5]))
@settings(max_examples=50)
def test_each_source_is_always_within_the_longest_sample_of_its_share(seed, count, longest):
    recipe = sf.Recipe(sources=random_sources(seed, count, longest), samples_per_step=500, steps=6)
    assert worst_drift(Order(recipe)) <= longest


@pytest.mark.parametrize("least", [-9, -1])
def test_so_it_is_with_a_thousand_sources(least):
    sources = random_sources(1, 1000, 300, lambda random: 10 ** random.uniform(least, 0))
    assert worst_drift(Order(sf.Recipe(sources=sources, tokens_per_step=50_000, steps=10))) <= 300


@given(st.integers(0, 99), st.integers(2, 8))
@settings(max_examples=15)
def test_so_it_is_under_linear_weight_schedules(seed, count):
    def ramp(random):
        return piecewise(
            {0: random.uniform(0.01, 1), 150: random.uniform(0.01, 1)}, interpolate=True
        )

    sources = random_sources(seed, count, 100, ramp)
    assert worst_drift(Order(sf.Recipe(sources=sources, samples_per_step=20, steps=150))) <= 100


def test_so_it_is_after_ten_trillion_tokens():
    sources = random_sources(0, 5, 1000, lambda random: random.uniform(0.1, 1))
    order = Order(sf.Recipe(sources=sources, tokens_per_step=10**5, steps=10**8 + 20))
    saved = state.save(order, order.start) | {"step": 10**8, "tokens": 10**13}
    for record in saved["sources"].values():
        record["given"] = [10**10, 2 * 10**12, 2 * 10**12]
    del saved["checksum"]
    place, _ = state.load(order, seal("stepfeed.feed", 1, saved), ())
    assert 0 < worst_drift(order, place) <= 1000
    assert order.advance(place).tokens > 10**13


def test_short_and_long_samples_get_equal_tokens():
    sources = {"short": Sized([10] * 50), "long": Sized([100] * 50)}
    tokens = tokens_by_source(ids_of(sf.Recipe(sources=sources, tokens_per_step=256, steps=40)))
    assert abs(tokens["short"] - tokens["long"]) <= 100


def test_a_small_source_is_repeated_in_new_orders_and_that_is_said_first(caplog):
    sources = {"small": Sized([10] * 10), "large": Sized([10] * 1000)}
    steps = iter(sf.Feed(sf.Recipe(sources=sources, tokens_per_step=100, steps=100)))
    first = next(steps)
    assert "'small' about 50 times" in caplog.text
    assert "large" not in caplog.text
    rows = [s.row for step in (first, *steps) for s in step.samples if s.source == "small"]
    epochs = np.reshape(rows, (50, 10))
    assert (np.sort(epochs) == np.arange(10)).all()
    assert len(np.unique(epochs, axis=0)) == 50


def test_when_a_source_ends_the_others_keep_their_ratio_with_no_burst():
    sources = {
        "a": sf.Source(Sized([10] * 99), weight=5),
        "b": sf.Source(Sized([10] * 99), weight=3),
        "c": sf.Source(Sized([10] * 20), weight=2, epochs=1),
    }
    (step,) = ids_of(sf.Recipe(sources=sources, samples_per_step=900, steps=1))
    names = "".join(sample[0] for sample in step).rpartition("c")[2]
    ahead = np.cumsum([3 if name == "a" else -5 for name in names]) / 8
    assert len(names) > 700
    assert np.abs(ahead).max() <= 2


def test_a_source_ignores_its_neighbours_and_its_position_in_the_recipe():
    def rows(**sources):
        steps = ids_of(sf.Recipe(sources=sources, samples_per_step=4))
        return [row for step in steps for name, row, *_ in step if name == "m"]

    store = Sized([1] * 40)
    assert rows(m=store) == rows(z=Sized([5] * 9), m=store, a=Sized([2] * 9)) != list(range(40))


@pytest.mark.parametrize("by", ["samples", "seconds", lambda clip: clip["seconds"]])
def test_blends_by_any_measure(by):
    clips = {"a": [{"seconds": 1 / 3}] * 7, "b": [{"seconds": 2.5}, {"seconds": 0.25}] * 4}
    recipe = sf.Recipe(sources=clips, samples_per_step=5000, steps=1, blend=sf.Blend(by=by))
    totals = Counter()
    for name, row, *_ in ids_of(recipe, collate=len)[0]:
        totals[name] += 1 if by == "samples" else clips[name][row]["seconds"]
        assert abs(totals["a"] - totals["b"]) <= 2 * (1 if by == "samples" else 2.5)


def test_blends_by_targets():
    masked = [{"input_ids": [1] * 10, "labels": [-100] * 8 + [1, 1]}] * 5
    recipe = sf.Recipe(
        sources={"masked": masked, "plain": [[1] * 11] * 5},
        samples_per_step=60,
        steps=1,
        blend=sf.Blend(by="targets"),
    )
    assert Counter(sample[0] for sample in ids_of(recipe)[0]) == {"masked": 50, "plain": 10}


def test_a_function_is_evaluated_once_a_sample():
    calls = Counter()

    def seconds(clip):
        calls[clip["id"]] += 1
        return 0.5

    clips = [{"id": number} for number in range(6)]
    ids_of(sf.Recipe(sources={"a": clips}, samples_per_step=9, steps=9, blend=sf.Blend(by=seconds)))
    assert calls == dict.fromkeys(range(6), 1)


@pytest.mark.parametrize(("temperature", "ratio"), [(1, 16), (2, 4), (1e9, 1)])
def test_a_temperature_weighs_sources_by_their_size(temperature, ratio):
    sources = {"large": Sized([2] * 800), "small": Sized([1] * 100)}
    blend = sf.Blend(temperature=temperature)
    tokens = tokens_by_source(
        ids_of(sf.Recipe(sources=sources, tokens_per_step=9000, steps=1, blend=blend))
    )
    assert tokens["large"] / tokens["small"] == pytest.approx(ratio, rel=0.01)


def test_a_weight_may_follow_the_tokens_seen():
    late = sf.Source(Sized([5] * 9), weight=on_tokens(piecewise({0: 0, 30: 1})))
    recipe = sf.Recipe(sources={"early": Sized([5] * 9), "late": late}, tokens_per_step=10, steps=5)
    assert [len({sample[0] for sample in step}) for step in ids_of(recipe)] == [1, 1, 1, 2, 2]


def multitask(**blend):
    sources = {"a": sf.Source(Sized([3, 9, 4] * 9), weight=3), "b": Sized([30, 2] * 9)}
    return sf.Recipe(
        sources=sources, samples_per_step=4, steps=200, blend=sf.Blend(per="step", **blend)
    )


@pytest.mark.parametrize("by", ["samples", "tokens"])
def test_whole_steps_come_from_one_source_exact_to_one_step(by):
    collate = {"a": lambda samples: "for a", "b": lambda samples: "for b"}
    steps = list(sf.Feed(multitask(by=by), collate=collate, dp_rank=1, dp_size=2))
    assert all({sample.source for sample in step.samples} == {step.source} for step in steps)
    assert all(step.batches[0].data == f"for {step.source}" for step in steps)
    amounts = np.array([step.tokens if by == "tokens" else 4 for step in steps])
    drift = np.cumsum(amounts * (0.75 - np.array([step.source == "a" for step in steps])))
    assert np.abs(drift).max() <= amounts.max()
    assert [step.source for step in sf.Feed(multitask(by=by))] == [step.source for step in steps]


def test_whole_steps_under_a_token_cap():
    recipe = multitask().replace(samples_per_step=None, tokens_per_step=2000, steps=8)
    steps = list(sf.Feed(recipe))
    assert Counter(step.source for step in steps) == {"a": 6, "b": 2}
    assert all(1970 < step.tokens <= 2000 for step in steps)
    assert_resumes_at_every_step(recipe)


def test_collates_that_would_have_to_share_a_micro_batch_are_refused():
    with pytest.raises(sf.StepfeedError, match='per="step"'):
        sf.Feed(multitask().replace(blend=None), collate={"a": len, "b": list})
