import runpy
from pathlib import Path

import numpy as np
import torch


def test_a_run_that_is_stopped_and_extended_is_the_longer_run(tmp_path):
    train = runpy.run_path(Path(__file__).parents[2] / "examples/multitask.py")["train"]
    whole, history = train(tmp_path / "whole", 60)
    _, first = train(tmp_path / "parts", 35)
    extended, second = train(tmp_path / "parts", 60)
    assert first + second == history
    torch.testing.assert_close(extended.state_dict(), whole.state_dict(), rtol=0, atol=0)
    for task, steps in ("water", 40), ("copper", 20):
        losses = [loss for source, _, loss in history if source == task]
        assert abs(len(losses) - steps) <= 1
        assert np.mean(losses[-5:]) < np.mean(losses[:3]) / 2
