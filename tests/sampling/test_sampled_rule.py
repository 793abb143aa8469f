import numpy as np
import pytest
from feeds import Sized, assert_resumes_at_every_step, ids_of
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import stepfeed as sf
from stepfeed.sampling.odds import power

WEIGHTS = np.array([0.5, 0.3, 0.2])


def recipe(samples, epochs=(None,) * 3, steps=1, **blend):
    sizes = [np.arange(1, 6), np.arange(5, 30), np.arange(1, 60, 3)]
    sources = {
        name: sf.Source(Sized(each), weight=weight, epochs=count)
        for name, each, weight, count in zip("abc", sizes, WEIGHTS, epochs, strict=True)
    }
    blend = sf.Blend(rule="sampled", **blend)
    return sf.Recipe(sources=sources, samples_per_step=samples, steps=steps, blend=blend)


def draws(recipe):
    (step,) = ids_of(recipe, collate=len)
    return np.array([("abc".index(name), stop - start) for name, _, start, stop, _ in step]).T


def deficits_before(sources, sizes):
    given = (sources[:, None] == np.arange(3)) * sizes[:, None]
    owed = WEIGHTS * sizes[:, None] - given
    return np.cumsum(owed, axis=0) - owed


@pytest.mark.parametrize(("alpha", "epsilon"), [(0, 1), (0.5, 1), (1, 1), (1, 30), (3, 5), (1, 0)])
def test_draws_fit_the_formula(alpha, epsilon):
    sources, sizes = draws(recipe(30_000, alpha=alpha, epsilon=epsilon))
    odds = WEIGHTS * (epsilon + np.maximum(deficits_before(sources, sizes).round(6), 0)) ** alpha
    odds[odds.sum(axis=1) == 0] = WEIGHTS
    chances = odds / odds.sum(axis=1, keepdims=True)
    # If the formula holds, a point drawn at random within each chosen chance is uniform.
    turns = np.arange(len(sources))
    within = np.random.default_rng(0).random(len(sources)) * chances[turns, sources]
    assert chances[turns, sources].min() > 0
    assert stats.kstest(chances.cumsum(axis=1)[turns, sources] - within, "uniform").pvalue > 1e-3


@pytest.mark.parametrize("alpha", [100, 1e300])
def test_a_huge_alpha_always_serves_a_source_that_is_far_behind(alpha):
    assert np.abs(deficits_before(*draws(recipe(5000, alpha=alpha)))).max() < 2 * 58


def test_an_ended_source_does_not_skew_the_others():
    sources, sizes = draws(recipe(20_000, epochs=(None, None, 3)))
    after = np.flatnonzero(sources == 2).max() + 1
    tokens = np.bincount(sources[after:], sizes[after:])
    assert tokens[0] / tokens[1] == pytest.approx(5 / 3, rel=0.01)


def test_resumes():
    assert_resumes_at_every_step(recipe(7, epochs=(None, 0.3, 0.2), steps=12, alpha=0.7))


@given(st.floats(0, 1), st.floats(0, 200))
def test_our_power_is_the_real_one(base, exponent):
    assert power(base, exponent) == pytest.approx(base**exponent, rel=1e-11, abs=1e-290)
