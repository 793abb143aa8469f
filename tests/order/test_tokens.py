"""A run that ends by its tokens."""

from itertools import accumulate

import numpy as np
import pytest
from feeds import Sized, assert_resumes_at_every_step, ids, ids_of

import stepfeed as sf

DATA = Sized(np.arange(40) % 9 + 1)  # 190 tokens
RECIPE = sf.Recipe(sources={"a": DATA}, tokens="1K", tokens_per_step=64)
LINE = {"type": "linear", "start_lr": 1, "stop_lr": 0}


@pytest.mark.parametrize("size", [{}, {"tokens_per_step": None, "samples_per_step": 7}])
@pytest.mark.parametrize("tokens", [1, 190, 1000])
def test_the_run_ends_with_the_step_that_reaches_them(tokens, size):
    recipe = RECIPE.replace(tokens=tokens, **size)
    totals = [0, *accumulate(step.tokens for step in sf.Feed(recipe))]
    assert totals[-2] < tokens <= totals[-1]
    assert len(sf.Feed(recipe)) == sf.forecast(recipe).steps == len(totals) - 1
    assert ids_of(recipe) == ids_of(recipe.replace(tokens=None, steps=len(totals) - 1))


def test_a_rate_knows_the_length_in_either_unit():
    steps = list(sf.Feed(RECIPE.replace(lr=LINE)))
    assert [s.lr for s in steps] == pytest.approx([1 - s.index / len(steps) for s in steps])
    steps = list(sf.Feed(RECIPE.replace(lr=LINE | {"unit": "tokens"})))
    before = [step.metrics["total_tokens"] - step.tokens for step in steps]
    assert [step.lr for step in steps] == pytest.approx([1 - tokens / 1000 for tokens in before])
    assert_resumes_at_every_step(RECIPE.replace(lr=LINE, tokens=300, skip_steps={2: 1}))


def test_a_weight_that_spans_the_run_goes_by_tokens_unless_it_counts_steps():
    def run(weight):
        return ids_of(RECIPE.replace(sources={"a": sf.Source(DATA, weight=weight), "b": DATA}))

    assert run(LINE) == run(LINE | {"unit": "tokens", "steps": "1K"}) != run(1)
    with pytest.raises(sf.StepfeedError, match="set its `unit` to tokens"):
        run(LINE | {"warmup_steps": 3})


def test_a_long_run_starts_without_a_replay():
    lr = {"type": "constant", "unit": "tokens", "start_lr": 1, "warmup_ratio": 0.5}
    first, second = zip(range(2), sf.Feed(RECIPE.replace(tokens="1.5T", lr=lr)), strict=False)
    assert second[1].lr == pytest.approx(first[1].tokens / 0.75e12)


def test_data_that_ends_sooner_is_refused_before_the_first_step():
    finite = RECIPE.replace(sources={"a": sf.Source(DATA, epochs=1)}, tokens=190)
    assert sum(step.tokens for step in sf.Feed(finite)) == 190
    for edits in {"tokens": 191}, {"skip_steps": {1: 1}}:
        with pytest.raises(sf.StepfeedError, match=r"runs out after \d+ tokens, but tokens is 19"):
            next(iter(sf.Feed(finite.replace(**edits))))
    assert "runs out after 190 tokens" in sf.forecast(finite.replace(tokens=191)).warnings[0]


def test_a_finished_run_can_be_extended():
    feed = sf.Feed(RECIPE.replace(tokens=300))
    before, longer = ids(feed), sf.Feed(RECIPE)
    longer.load_state_dict(feed.state_dict())
    assert before + ids(longer) == ids_of(RECIPE)
