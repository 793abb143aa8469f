"""The examples run, and learn."""

import re
import socket

import pytest
from training.example_jobs import jax_under_two_layouts, launcher, run_scripts, script


@pytest.fixture
def run(warm_process, tmp_path):
    return lambda *commands: warm_process.submit(run_scripts, tmp_path, *commands).result()


def numbers(pattern, printed):
    return [float(number) for number in re.findall(rf"{pattern} ([\d.e-]+)", printed)]


def test_trainer_fine_tunes_distilgpt2(run, tmp_path):
    options = ["--steps", 2, "--tokens-per-step", 256, "--save-steps", 0]
    [printed] = run((script, "trainer_finetune.py", tmp_path / "out", *options))
    [before], [after] = numbers("held-out loss", printed), numbers("->", printed)
    assert after < before < 6


def test_accelerate_lightning_and_two_launchers_train_the_same_model(run, tmp_path):
    [accelerate] = run((script, "accelerate_loop.py", tmp_path / "accelerate"))
    [lightning] = run((script, "lightning_module.py", tmp_path / "lightning"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    first_node, _ = run(*((launcher, node, port, tmp_path / "run.pt") for node in (0, 1)))

    losses = numbers(r"step \d+: loss", first_node)
    assert len(losses) == 3
    assert losses[-1] < min(losses[0], 3.5)
    assert numbers(r"step \d+: loss", accelerate) == pytest.approx(losses, abs=0.002)
    [held_out] = numbers("held-out loss", first_node)
    assert numbers("held-out loss", lightning) == pytest.approx([held_out], abs=0.002)
    assert "on 2 ranks" in first_node


def test_steered_weights_resume_exactly(run, tmp_path):
    def steps(checkpoint, *options):
        [printed] = run((script, "steer_weights.py", tmp_path / checkpoint, *options))
        return re.findall(r"^step .*", printed, re.MULTILINE)

    whole = steps("whole.pt")
    assert steps("cut.pt", "--stop-after", 11) == whole[:12]
    assert steps("cut.pt") == whole[10:]
    assert [line.count("33.3%") for line in (whole[4], whole[5])] == [3, 0]


def test_jax_compiles_once_a_width_and_learns_the_same_under_any_layout(run):
    [printed] = run((jax_under_two_layouts,))
    losses = numbers("loss", printed)
    assert losses[2] < losses[0] < 5.5
    assert numbers("compiled", printed) == [3]
    assert numbers("difference", printed)[0] < 1e-5


def test_smollm_learns_tool_calls(run):
    [printed] = run((script, "tool_calling.py", "--steps", 2, "--samples-per-step", 1))
    first, second = numbers("loss", printed)
    assert second < first < 4
    assert 30 < numbers(" on", printed)[0] < 50 < numbers(" of", printed)[0]
    assert '{"name": "multiply", "parameters"' in printed


def test_dpo_starts_at_log_2_and_learns_the_preference(run):
    [printed] = run((script, "dpo.py", "--steps", 2, "--pairs-per-step", 1))
    first, second = numbers("loss", printed)
    assert (second < first, first, numbers("accuracy", printed)[1]) == (True, 0.693, 1)


def test_distilbert_learns_to_classify(run):
    [printed] = run((script, "classifier.py", "--steps", 3))
    assert numbers("held-out loss", printed)[0] < numbers("step 0: loss", printed)[0] < 0.8


def test_t5_learns_to_write_dates(run, tmp_path):
    [printed] = run((script, "t5.py", tmp_path / "out", "--steps", 2))
    [before], [after] = numbers("held-out loss", printed), numbers("->", printed)
    assert after < before < 8
