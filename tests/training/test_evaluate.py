import pytest
import torch
from torch import nn
from training import toys

import stepfeed as sf
from stepfeed.torch import Loss, causal_lm_loss, evaluate, sum_by_sample, token_log_probs

SAMPLES = toys.documents(10)


def feed_of(samples, layout=None, **settings):
    return sf.Feed(sf.Recipe(sources={"a": samples}, samples_per_step=4, **settings), layout)


@pytest.mark.parametrize("loss_per", ["token", "sample"])
def test_the_mean_is_exact_and_the_model_is_left_as_it_was(loss_per):
    masked = {"input_ids": [5, 6], "labels": [-100, -100]}
    feed = feed_of([*SAMPLES, masked], sf.Layout(40), loss_per=loss_per)
    model = nn.Sequential(toys.TinyLM().eval(), nn.Dropout(0.5))
    expected = toys.big_batch_loss(model[0], SAMPLES, loss_per).item()
    seen = []
    for step in feed:  # even in the middle of training on the same feed
        seen.append(step.index)
        loss = evaluate(model, feed, causal_lm_loss)
        assert (loss, loss.samples, loss.outputs) == (pytest.approx(expected, rel=1e-12), 11, [])
    assert seen == [0, 1, 2]
    assert [model[0].training, model[1].training] == [False, True]


def test_metrics_are_means_over_the_whole_feed():
    def loss_fn(model, data):
        summed, tokens = model(data), data["attention_mask"].sum()
        return Loss(summed, metrics={"half": summed / 2, "length": (tokens, len(summed))})

    samples = [[0, 1], [0, 2], [0, 3], [0, 4], [0, 10, 10, 10, 10]]
    loss = evaluate(toys.StatedLosses(), feed_of(samples, shuffle=False), loss_fn)
    assert (loss, loss.metrics) == (6.25, {"half": 3.125, "length": 2.6})


@pytest.mark.parametrize(
    "layout",
    [sf.Layout(10, count_multiple=4), sf.Layout(16, widths=[16], packed=True, round_to=2)],
)
def test_outputs_come_back_in_the_original_order(layout):
    def tokens(model, data):
        return Loss(model(data), token_outputs=data["input_ids"])

    def sums(model, data):
        return Loss(model(data), outputs=model(data))

    samples = [[1] * 2, [2] * 9, [3] * 5]
    model, feed = toys.StatedLosses(), feed_of(samples, layout)
    assert [row.tolist() for row in evaluate(model, feed, tokens).outputs] == samples
    assert evaluate(model, feed, sums).outputs == [1, 16, 12]

    rollout = toys.padded([{"input_ids": ids, "labels": ids} for ids in samples])
    on_the_left = {name: column.flip(1) for name, column in rollout.items()}
    for batch in (rollout, on_the_left):
        outputs = evaluate(model, sf.plan_step([2, 9, 5], layout), tokens, batch=batch).outputs
        assert [row.tolist() for row in outputs] == samples


def test_a_feed_that_repeats_samples_is_refused():
    with pytest.raises(sf.StepfeedError, match="comes a second time, at step 2"):
        evaluate(toys.TinyLM(), feed_of(SAMPLES, steps=5), causal_lm_loss)


@pytest.mark.parametrize(
    ("outputs", "words"),
    [({"outputs": [1]}, "needs as many"), ({"token_outputs": torch.ones(4, 1)}, "one value a")],
)
def test_outputs_of_the_wrong_shape_are_refused(outputs, words):
    with pytest.raises(sf.StepfeedError, match=words):
        evaluate(toys.StatedLosses(), feed_of(SAMPLES), lambda m, data: Loss(m(data), **outputs))


def test_a_loss_that_takes_a_gradient_is_told_how_to():
    def force_loss(model, data):
        [force] = torch.autograd.grad(model(data["x"].requires_grad_()).sum(), data["x"])
        return force.square().sum()

    model, feed = nn.Linear(3, 1), feed_of([{"x": torch.ones(3)}] * 2)
    with pytest.raises(sf.StepfeedError, match=r"@torch.enable_grad\(\)"):
        evaluate(model, feed, force_loss)
    loss = evaluate(model, feed, torch.enable_grad()(force_loss))
    assert (loss, model.weight.grad) == (pytest.approx(model.weight.square().sum().item()), None)


def test_a_groups_loss_is_the_mean_over_its_sources():
    def loss_fn(model, data):
        return sum_by_sample(-token_log_probs(model, data), data)

    def evaluated(sources):
        return evaluate(model, sf.Feed(sf.Recipe(sources=sources, samples_per_step=4)), loss_fn)

    model, samples = toys.TinyLM(), toys.documents(9)
    web = {"crawl": samples[:2], "edu": samples[2:7]}
    losses = evaluated({"web": sf.Group(web), "chat": samples[7:]}).by_source
    assert set(losses) == {"web/crawl", "web/edu", "chat"}
    assert losses["web"] == pytest.approx(float(evaluated(web)))
    with pytest.raises(KeyError):
        losses["we"]
