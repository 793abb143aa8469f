"""Hardware never changes the maths."""

from itertools import islice

import numpy as np
import pytest
from feeds import Sized
from hypothesis import given, settings
from hypothesis import strategies as st

import stepfeed as sf

LAYOUTS = st.builds(
    sf.Layout,
    st.integers(24, 100),
    packed=st.booleans(),
    max_samples=st.none() | st.integers(1, 4),
    round_to=st.sampled_from([1, 4]),
    count_multiple=st.integers(1, 3),
)


def recipe(**settings):
    sources = {"a": Sized(np.arange(50) % 20 + 1), "b": Sized(np.arange(9) + 1)}
    return sf.Recipe(sources=sources, steps=4, lr=lambda step: 0.9**step, **settings)


@given(LAYOUTS, st.integers(1, 9), st.integers(1, 20), st.sampled_from(["token", "sample"]))
@settings(max_examples=60)
def test_ranks_share_the_one_step_within_budget(layout, size, samples, loss_per):
    run = recipe(samples_per_step=samples, loss_per=loss_per)
    feeds = [sf.Feed(run, layout, dp_rank=rank, dp_size=size) for rank in range(size)]
    for whole, *steps in zip(sf.Feed(run), *feeds, strict=True):
        for step in steps:
            assert (step.samples, step.lr, step.targets) == (whole.samples, whole.lr, whole.targets)
            assert step.state == whole.state
            assert [batch.last for batch in step.batches] == [False] * (
                len(steps[0].batches) - 1
            ) + [True]
        batches = [batch for step in steps for batch in step.batches]
        assert max(batch.data["input_ids"].size for batch in batches) <= layout.max_tokens
        assert all(batch.filler == (not batch.samples) for batch in batches)

        def weighed(batches):
            return sorted(pair for b in batches for pair in zip(b.samples, b.weights, strict=True))

        assert weighed(batches) == weighed(whole.batches)


@pytest.mark.parametrize("knows_targets", [True, False])
def test_a_rank_reads_only_its_own_samples(knows_targets):
    class Plain:
        fingerprint, sizes = "plain", [4] * 640

        def __len__(self):
            return 640

        def read(self, rows):
            reads.extend(rows.tolist())
            return [[1, 2, 3, 4] for _ in rows]

    store = Sized([4] * 640) if knows_targets else Plain()
    reads = getattr(store, "reads", [])
    run = sf.Recipe(sources={"a": store}, samples_per_step=128)
    steps = list(islice(sf.Feed(run, sf.Layout(8), dp_rank=5, dp_size=64), 3))
    assert set(reads) == {
        each.row for step in steps for batch in step.batches for each in batch.samples
    }
    assert len(reads) == 6
    assert steps[0].targets == 3 * 128


@pytest.mark.parametrize(
    ("environment", "given", "expected"),
    [
        ({}, {}, (0, 1)),
        ({"RANK": "2", "WORLD_SIZE": "3"}, {}, (2, 3)),
        ({"RANK": "2", "WORLD_SIZE": "4"}, {"dp_rank": 1, "dp_size": 2}, (1, 2)),
        ({"RANK": "2", "WORLD_SIZE": "4"}, {"dp_size": 1}, (0, 1)),
        ({"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}, {}, (1, 2)),
        ({"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "8"}, {}, (3, 8)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, {}, (0, 1)),  # a batch script, without srun
    ],
)
def test_ranks_are_resolved_at_the_first_step(environment, given, expected, monkeypatch):
    feed = sf.Feed(recipe(samples_per_step=4), **given)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    step = next(iter(feed))
    assert (step.dp_rank, step.dp_size) == expected


@pytest.mark.parametrize(
    ("environment", "given", "message"),
    [
        ({}, {"dp_rank": 2, "dp_size": 2}, "ranks 0 to 1"),
        ({}, {"dp_size": 0}, "dp_size must be"),
        ({}, {"dp_size": 4}, "give dp_rank too"),
        ({}, {"group": object()}, "not initialized"),
        ({}, {"workers": -1}, "workers must be"),
        ({}, {"layout": 8192}, r"Layout\(8192\)"),
        ({"WORLD_SIZE": "2"}, {}, "not RANK"),
        ({"RANK": "x", "WORLD_SIZE": "2"}, {}, "RANK='x'"),
    ],
)
def test_doubtful_ranks_are_refused(environment, given, message, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(sf.StepfeedError, match=message):
        next(iter(sf.Feed(recipe(samples_per_step=4), **given)))


def test_integers_of_another_size_are_not_tokens():
    class Boards:
        fingerprint, sizes = "boards", np.ones(4, int)

        def __len__(self):
            return 4

        def read(self, rows):
            return [np.zeros(9, int) for _ in rows]

    (step,) = sf.Feed(sf.Recipe(sources={"a": Boards()}, samples_per_step=4), collate=list)
    assert (step.targets, step.batches[0].scale) == (4, 0.25)
