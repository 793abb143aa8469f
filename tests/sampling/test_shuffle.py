import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from order_oracle import shuffled_item
from scipy import stats

from stepfeed.sampling.shuffle import shuffled

KEYS = st.integers(0, 2**64 - 1)
UNLIKELY = 1e-4


def epochs(length, count, key=1):
    return shuffled(key, length, 0, length * count).reshape(count, length)


@given(KEYS, st.integers(1, 300) | st.integers(1, 2**50), st.integers(0, 2**60))
def test_matches_the_oracle(key, length, position):
    expected = [shuffled_item(key, length, position + i) for i in range(5)]
    assert shuffled(key, length, position, 5).tolist() == expected


@given(KEYS, st.integers(1, 3000))
def test_each_epoch_holds_every_item_once(key, length):
    assert (np.sort(epochs(length, 3, key)) == np.arange(length)).all()


@pytest.mark.parametrize("length", [2, 3, 5])
def test_every_order_of_a_few_items_is_equally_likely(length):
    counts = Counter(map(tuple, epochs(length, 30_000).tolist()))
    assert len(counts) == math.factorial(length)
    assert stats.chisquare(list(counts.values())).pvalue > UNLIKELY


@pytest.mark.parametrize("length", [100, 257, 300])
def test_any_item_is_as_likely_at_any_position(length):
    cells = epochs(length, 5000) * length + np.arange(length)
    counts = np.bincount(cells.ravel(), minlength=length**2).reshape(length, length)
    assert stats.chi2_contingency(counts).pvalue > UNLIKELY


@pytest.mark.parametrize("length", [257, 1024])
@pytest.mark.parametrize("gap", [1, 16, 32])
def test_two_positions_hold_independent_items(length, gap):
    orders = epochs(length, 10_000)
    distances = (orders[:, gap::64] - orders[:, :-gap:64]) % length
    assert stats.chisquare(np.bincount(distances.ravel())[1:]).pvalue > UNLIKELY


@pytest.mark.parametrize("length", [10**5, 2**20, 10**9, 2**40 + 1])
def test_a_long_run_has_no_pattern(length):
    items = shuffled(5, length, 0, 20_000)
    assert stats.kstest(items / length, "uniform").pvalue > UNLIKELY
    for values in (items % 16, items % 7, items * 8 // length):
        assert stats.chisquare(np.bincount(values)).pvalue > UNLIKELY
        pairs = stats.contingency.crosstab(values[:-1:2], values[1::2]).count
        assert stats.chi2_contingency(pairs).pvalue > UNLIKELY


def test_neighbouring_keys_and_epochs_are_unrelated():
    orders = [*epochs(50_000, 2, key=0), *epochs(50_000, 2, key=1), np.arange(50_000)]
    assert np.abs(np.corrcoef(orders) - np.eye(5)).max() < 0.02
