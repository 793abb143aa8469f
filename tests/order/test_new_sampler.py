"""A new way to draw needs one class, one row of the table and one key of the recipe."""

from functools import cached_property

import numpy as np
import pytest
from feeds import Sized, assert_resumes_at_every_step

import stepfeed as sf
from stepfeed.errors import StateError
from stepfeed.order.samplers import SAMPLERS
from stepfeed.order.samplers.epochs import Epochs


class ShortestFirst(Epochs):
    """A curriculum: every epoch goes from the shortest sample to the longest."""

    state_key = "shortest_first"

    @cached_property
    def _by_size(self):
        _, starts, stops = self.pieces.locate(np.arange(len(self.pieces)))
        return np.argsort(stops - starts, kind="stable")

    def draw(self, position, count):
        return self._by_size[np.arange(position, position + count) % len(self.pieces)]


class Source(sf.Source):
    shortest_first: bool = False


@pytest.fixture(autouse=True)
def in_the_table(monkeypatch):
    monkeypatch.setitem(SAMPLERS, "shortest_first", ShortestFirst)


def recipe_of(**keys):
    return sf.Recipe(sources={"s": Source(Sized([3, 1, 4, 2]), **keys)}, samples_per_step=3)


def test_it_draws_resumes_and_is_forecast():
    recipe = recipe_of(shortest_first=True, epochs=2)
    steps = list(sf.Feed(recipe))
    assert [step.samples.sizes.tolist() for step in steps] == [[1, 2, 3], [4, 1, 2], [3, 4]]
    assert steps[-1].metrics["epochs/s"] == sf.forecast(recipe).sources["s"].epochs == 2
    assert_resumes_at_every_step(recipe)


@pytest.mark.parametrize(("then", "edit"), [(False, "added"), (True, "removed")])
def test_the_state_of_another_sampler_is_refused(then, edit):
    state = next(iter(sf.Feed(recipe_of(shortest_first=then)))).state
    with pytest.raises(StateError, match=f"its shortest_first was {edit}"):
        sf.Feed(recipe_of(shortest_first=not then)).load_state_dict(state)
