import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import stepfeed as sf
from stepfeed.torch import Loss, accumulate


def test_the_speech_example_learns_the_same_under_any_layout(tmp_path):
    example = runpy.run_path(Path(__file__).parents[2] / "examples/speech.py")
    manifest = example["write_corpus"](tmp_path)
    _, losses = example["train"](manifest)
    assert losses[-1] < losses[0] / 10
    _, in_one_batch = example["train"](manifest, 3, None)
    assert in_one_batch == pytest.approx(losses[:3], rel=1e-3)
    recipe = example["recipe_for"](manifest, 3)
    for step in sf.Feed(recipe, example["LAYOUT"], collate=example["collate"]):
        for batch in step.batches:
            assert batch.data["frames"].tolist() == batch.samples.sizes.tolist()
            assert batch.data["features"][..., 0].numel() <= 800
            assert batch.data["texts"].numel() <= 48


@pytest.mark.parametrize("from_feed", [True, False])
def test_a_term_may_be_a_mean_over_an_extra_size(from_feed):
    edges, values = np.array([9, 0, 4, 7, 1]), np.arange(5.0)
    layout, model = sf.Layout(9, extra_limits={"edges": 9}), torch.nn.Linear(1, 1, bias=False)

    def loss(model, data):
        total = model.weight.sum() * data["value"].sum()
        return Loss(total * 0, terms={"bonds": (total, "edges")})

    if from_feed:
        source = sf.Source([{"value": each} for each in values], extra_sizes={"edges": edges})
        [step] = sf.Feed(sf.Recipe(sources={"a": source}, samples_per_step=5), layout)
        result = accumulate(model, step, loss)
    else:
        plan = sf.plan_step([1] * 5, layout, extra_sizes={"edges": edges})
        batch = {"input_ids": torch.ones(5, 1, dtype=int), "value": torch.tensor(values)}
        result = accumulate(model, plan, loss, batch=batch)
    assert model.weight.grad.item() == pytest.approx(10 / 21)
    assert result.metrics["bonds"] == pytest.approx(model.weight.item() * 10 / 21)
