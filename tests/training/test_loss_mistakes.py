"""Losses and models that do not suit their batches are named, with advice that works."""

import warnings

import pytest
import torch
from parts.parts_kit import CLASS, TRANSLATION, recipe_of, records_of
from torch.nn import functional
from training.part_jobs import TASKS, bert, class_loss, llama, t5
from transformers import LlamaForSequenceClassification

import stepfeed as sf
from stepfeed.torch import accumulate, causal_lm_loss
from stepfeed.torch.tensors import to_device

DPO = TASKS["dpo"]
ANSWERED = {"prompt": "prompt", "completion": "completion"}


def step_of(field, layout=None):
    [step] = sf.Feed(recipe_of(records_of(field, 6), field), layout)
    return step


@pytest.mark.parametrize(
    "reduce",
    [
        lambda losses: losses.mean(),
        lambda losses: -(-losses).mean(dim=0),
        lambda losses: losses.mean().double() / 2 + 0.1 * losses.sum(),
        lambda losses: functional.mse_loss(losses, 0 * losses.detach()),
    ],
)
def test_any_final_mean_draws_a_warning(reduce):
    with pytest.warns(UserWarning, match="returned a mean"):
        accumulate(llama(), step_of(DPO.field), lambda *both: reduce(DPO.loss_fn(*both)))


@pytest.mark.filterwarnings("error:the loss function returned")
def test_the_advice_for_a_mean_gives_the_loss_of_one_batch():
    def summed_classes(model, data):
        logits = model(data["input_ids"], attention_mask=data["attention_mask"]).logits
        return functional.cross_entropy(logits, data["labels"], reduction="sum")

    def times_count(model, data):
        return model(**data).loss * (data["labels"][:, 1:] != -100).sum()

    for model, field, loss_fn in [
        (t5(), TRANSLATION, causal_lm_loss),
        (bert(), CLASS, summed_classes),
        (llama(), ANSWERED, times_count),
    ]:
        whole = model(**to_device(step_of(field).batches[0].data, torch.device("cpu"))).loss.item()
        assert accumulate(model, step_of(field, sf.Layout(28)), loss_fn) == pytest.approx(
            whole, rel=1e-5
        )


def test_a_decoder_that_would_score_padding_is_warned_of():
    config = llama(pad_token_id=7, num_labels=3).config
    model, step = LlamaForSequenceClassification(config), step_of(CLASS)
    with pytest.warns(UserWarning, match="set model.config.pad_token_id = 0"):
        accumulate(model, step, class_loss)
    config.pad_token_id = 0
    with warnings.catch_warnings(action="error", category=UserWarning):
        alone = accumulate(model, step_of(CLASS, sf.Layout(99, max_samples=1)), class_loss)
        assert accumulate(model, step, class_loss) == pytest.approx(alone, rel=1e-5)


def unmasked(model, data):
    return functional.cross_entropy(
        model(data["input_ids"]).logits, data["labels"], reduction="sum"
    )


@pytest.mark.parametrize(
    ("model", "field", "packed", "loss_fn", "advice"),
    [
        (bert, CLASS, True, class_loss, "without packed=True"),
        (bert, CLASS, True, unmasked, "without packed=True"),
        (bert, CLASS, False, causal_lm_loss, "one label.*give a loss_fn"),
        (t5, ANSWERED, False, causal_lm_loss, "set `field` to {source, target}"),
    ],
)
def test_a_batch_that_the_model_cannot_take_is_explained(model, field, packed, loss_fn, advice):
    with pytest.raises(sf.StepfeedError, match=advice):
        accumulate(model(), step_of(field, sf.Layout(99, packed=packed)), loss_fn)
