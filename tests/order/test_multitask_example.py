import re
import runpy
from pathlib import Path

import numpy as np
import torch

import stepfeed as sf

EXAMPLE = Path(__file__).parents[2] / "examples/multitask.py"


def test_a_run_that_is_stopped_and_extended_is_the_longer_run(tmp_path):
    train = runpy.run_path(EXAMPLE)["train"]
    whole, history = train(tmp_path / "whole", 60)
    _, first = train(tmp_path / "parts", 35)
    extended, second = train(tmp_path / "parts", 60)
    assert first + second == history
    torch.testing.assert_close(extended.state_dict(), whole.state_dict(), rtol=0, atol=0)
    for task, steps in ("water", 40), ("copper", 20):
        losses = [loss for source, _, loss in history if source == task]
        assert abs(len(losses) - steps) <= 1
        assert np.mean(losses[-5:]) < np.mean(losses[:3]) / 2


def test_spare_rows_change_no_loss(tmp_path):
    train = runpy.run_path(EXAMPLE)["train"]
    _, plain = train(tmp_path / "plain", 3)
    model, fixed = train(tmp_path / "fixed", 3, sf.Layout(126, widths=[18]))
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    np.testing.assert_allclose([each[2] for each in fixed], [each[2] for each in plain], rtol=1e-3)


def test_nor_do_they_break_the_guides_loop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (EXAMPLE.parents[1] / "docs/guides/multitask.md").read_text()
    data, recipe, loop, *_ = re.findall(r"(?:python|yaml)\n(.*?)(?:```|-->)", page, re.DOTALL)
    Path("recipe.yaml").write_text(recipe)
    assert "64, packed=True" in loop
    exec(data + loop.replace("64, packed=True", "140, widths=[20]"), names := {})
    assert names["loss"] > 0
    assert all(parameter.isfinite().all() for parameter in names["model"].parameters())
