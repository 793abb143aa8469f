"""Killed on 2 ranks and resumed on 3 under another budget, a run ends as an unbroken static one."""

import pytest
from training import resume_jobs, toys
from training.launching import KILLED

import stepfeed as sf


@pytest.mark.parametrize(
    "name", ["plain", "ddp", "fsdp", "accelerate", "trainer", "lightning_ddp", "lightning_fsdp"]
)
def test_killed_on_2_ranks_and_resumed_on_3(on_ranks, tmp_path, name):
    job = getattr(resume_jobs, name)
    assert on_ranks(2, job, tmp_path, sf.Layout(64), False) == [KILLED, KILLED]
    results = on_ranks(3, job, tmp_path, sf.Layout(40, packed=True), True)

    weights, losses, held_out = resume_jobs.static_run()
    one_step_short, _, _ = resume_jobs.static_run(resume_jobs.STEPS - 1)
    assert toys.relative_error(one_step_short, weights) > 1e-3
    samples = {step.index: list(step.samples) for step in sf.Feed(resume_jobs.recipe())}
    for result in results:
        assert toys.relative_error(result["weights"], weights) < 1e-5
        if "samples" in result:
            assert result["samples"] == {index: samples[index] for index in (4, 5, 6)}
        if "losses" in result:
            assert result["losses"] == pytest.approx(losses, rel=1e-5)
        if "held_out" in result:
            assert result["held_out"] == pytest.approx(held_out, rel=1e-5)
