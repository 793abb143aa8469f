"""With samples skipped, real gloo ranks have the gradient of one big batch of the rest."""

import pytest
from training import skip_jobs, toys


@pytest.mark.parametrize(
    ("size", "wrapper", "loss_per", "workers", "collate"),
    [
        (1, "ddp", "sample", 0, None),
        (1, "ddp", "token", 1, toys.padded),
        (3, "ddp", "token", 0, None),
        (3, "ddp", "sample", 1, toys.padded),
        (3, "fsdp", "token", 1, None),
    ],
)
def test_one_sample_in_a_hundred(on_ranks, size, wrapper, loss_per, workers, collate):
    first, *others = on_ranks(size, skip_jobs.one_in_a_hundred, wrapper, loss_per, workers, collate)
    assert others == [first] * (size - 1)  # states and metrics
    assert sum(each[f"skipped_samples/{name}"] for each in first[2:] for name in "ab") == 6


@pytest.mark.parametrize("job", [skip_jobs.terms, skip_jobs.pairs])
def test_terms_and_pairs(on_ranks, job):
    assert on_ranks(3, job) == [None] * 3  # each rank asserts


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_whole_micro_batch_share_or_step(on_ranks, wrapper):
    assert on_ranks(3, skip_jobs.wholes, wrapper) == [None] * 3


def test_all_ranks_fail_together_when_one_passes_max_skipped(on_ranks):
    first, *others = on_ranks(3, skip_jobs.one_rank_fails)
    assert others == [first] * 2
    assert "over max_skipped 0.01" in first[1]


@pytest.mark.parametrize("job", [skip_jobs.trainer, skip_jobs.lightning])
def test_other_trainers(on_ranks, job, tmp_path):
    weights, held_out = skip_jobs.in_one_process()
    for found, loss in on_ranks(3, job, tmp_path):
        assert toys.relative_error(found, weights) < 1e-7
        assert loss == pytest.approx(held_out)
