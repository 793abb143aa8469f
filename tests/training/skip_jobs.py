"""What each rank runs in test_skips.py."""

import numpy as np
import pytest
import torch.distributed as dist
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from training import part_jobs, resume_jobs, toys
from training.rank_jobs import WRAPPERS

import stepfeed as sf
from stepfeed.integrations.transformers import FeedTrainer
from stepfeed.torch import Loss, accumulate, causal_lm_loss, evaluate

SAMPLES = [each | {"row": row} for row, each in enumerate(toys.documents(600, longest=12))]
TORN = set(np.random.default_rng(0).choice(600, 6, replace=False).tolist())


def recipe(torn, count=600, **settings):
    def transform(sample):
        if sample.pop("row") in torn:
            raise sf.SkipSample("torn")
        return sample

    halves = {"a": SAMPLES[:count:2], "b": SAMPLES[1:count:2]}
    sources = {name: sf.Source(half, transform=transform) for name, half in halves.items()}
    return sf.Recipe(sources=sources, **{"samples_per_step": 300} | settings)


def rows_of(samples):
    return [2 * each.row + (each.source == "b") for each in samples]


def rest_of(samples, torn):
    return [SAMPLES[row] for row in rows_of(samples) if row not in torn]


def assert_exact(model, step, torn, loss_per="token"):
    model.zero_grad()
    loss, rest = accumulate(model, step, causal_lm_loss), rest_of(step.samples, torn)
    assert loss.samples == len(rest)
    if not rest:
        assert (loss, loss.no_targets, toys.gradient(model).any()) == (0, True, False)
        return
    expected, gradient = toys.big_batch(toys.TinyLM(), rest, loss_per)
    assert loss == pytest.approx(expected)
    assert toys.relative_error(toys.gradient(model), gradient) < 1e-10
    for source, mean in loss.by_source.items():
        own = rest_of([each for each in step.samples if each.source == source], torn)
        assert mean == pytest.approx(toys.big_batch_loss(toys.TinyLM(), own, loss_per).item())


def one_in_a_hundred(wrapper, loss_per, workers, collate):
    """Run a step, and resume under another layout."""
    model, run = WRAPPERS[wrapper](toys.TinyLM()), recipe(TORN, loss_per=loss_per)
    first = next(iter(sf.Feed(run, sf.Layout(512), workers=workers, collate=collate)))
    assert_exact(model, first, TORN, loss_per)
    feed = sf.Feed(run, sf.Layout(400, packed=not collate), workers=workers, collate=collate)
    feed.load_state_dict(first.state)
    for step in feed:
        assert_exact(model, step, TORN, loss_per)
    held = evaluate(model, feed, causal_lm_loss)
    whole = toys.big_batch_loss(
        toys.TinyLM(), [x for x in SAMPLES if x["row"] not in TORN], loss_per
    )
    assert (held, held.samples) == (pytest.approx(whole.item()), 594)
    return first.state, feed.state_dict(), first.metrics, step.metrics


def terms():
    def loss_fn(model, data):
        loss = toys.two_terms(model, data)
        rows = (data["row"].double().sum(), "rows")
        return Loss(loss.summed, terms={**loss.terms, "one": rows})

    def transform(sample):
        if sample["row"] in (2, 7):
            raise sf.SkipSample
        return sample

    model = WRAPPERS["ddp"](toys.TinyLM())
    source = sf.Source(SAMPLES[:9], transform=transform, extra_sizes={"rows": "row"})
    [step] = sf.Feed(sf.Recipe(sources={"s": source}, samples_per_step=9), sf.Layout(24))
    rest = [SAMPLES[row] for row in range(9) if row not in (2, 7)]
    means, gradient = toys.two_terms_in_one_batch(toys.TinyLM(), rest)
    assert accumulate(model, step, loss_fn).metrics == pytest.approx(means | {"one": 1})
    assert toys.relative_error(toys.gradient(model), gradient) < 1e-10


def pairs():
    def transform(pair):
        if pair["row"] % 3:
            return pair
        raise sf.SkipSample

    task = part_jobs.TASKS["dpo"]
    records = [x | {"row": row} for row, x in enumerate(part_jobs.records_of(task.field, 8))]
    source = sf.Source(records, field=task.field, keep=["row"], transform=transform)
    run = sf.Recipe(sources={"s": source}, tokenizer="bytes", samples_per_step=8)
    model, alone = WRAPPERS["ddp"](task.model()), task.model()
    task.in_one_batch(alone, [x for x in records if x["row"] % 3])[0].mean().backward()
    accumulate(model, next(iter(sf.Feed(run, sf.Layout(56)))), task.loss_fn)
    assert toys.relative_error(toys.gradient(model), toys.gradient(alone)) < 1e-5


def wholes(wrapper):
    """Skip a micro-batch, a rank's share, a step, and all the data."""
    model, layout = WRAPPERS[wrapper](toys.TinyLM()), sf.Layout(24, max_samples=2)

    def first_step(torn, count=18, **ranks):
        return next(iter(sf.Feed(recipe(torn, count, samples_per_step=9), layout, **ranks)))

    planned = first_step((), dp_rank=1, dp_size=3)
    share = [row for batch in planned.batches for row in rows_of(batch.samples)]
    for torn in (rows_of(planned.batches[0].samples), share, rows_of(planned.samples), range(18)):
        assert_exact(model, first_step(torn), torn)
    # This rank can read nothing, though the others can.
    assert_exact(model, first_step(range(18) if dist.get_rank() == 1 else ()), share)


def one_rank_fails():
    model, torn = WRAPPERS["ddp"](toys.TinyLM()), range(600) if dist.get_rank() == 1 else ()
    try:
        for step in sf.Feed(recipe(torn, samples_per_step=12)):
            accumulate(model, step, causal_lm_loss)
    except sf.StepfeedError as error:
        return step.index, str(error)


def short_run():
    """The first step loses a sample, and the second all."""
    settings = {"count": 18, "samples_per_step": 6, "lr": 0.01}
    steps = list(sf.Feed(recipe((), **settings), dp_rank=0, dp_size=1))
    torn = [*rows_of(steps[0].samples[:1]), *rows_of(steps[1].samples)]
    feeds = [sf.Feed(recipe(torn, **settings), sf.Layout(24)) for _ in range(2)]
    return [rest_of(step.samples, torn) for step in steps], *feeds


def in_one_process():
    model, (batches, *_) = toys.TinyLM(), short_run()
    optimizer = resume_jobs.adamw(model)
    optimizer.param_groups[0]["lr"] = 0.01
    for batch in batches:
        if batch:
            toys.big_batch(model, batch)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    rest = [sample for batch in batches for sample in batch]
    return toys.flat(model.parameters()), toys.big_batch_loss(model, rest).item()


def trainer(folder):
    model, (_, feed, held_out) = toys.TinyLM(), short_run()
    arguments = resume_jobs.training_arguments(folder, max_grad_norm=0, save_strategy="no")
    trainer = FeedTrainer(model, arguments, train_dataset=feed, eval_dataset=held_out)
    trainer.train()
    return toys.flat(model.parameters()), trainer.evaluate()["eval_loss"]


def lightning(folder):
    model, (_, feed, held_out) = toys.TinyLM(), short_run()
    options = {"strategy": "ddp", "devices": 3, "plugins": [TorchElasticEnvironment()]}
    trainer = resume_jobs.lightning_trainer(folder, val_check_interval=3, **options)
    trainer.fit(resume_jobs.Module(model, feed, val_feed=held_out))
    return toys.flat(model.parameters()), trainer.callback_metrics["val_loss"].item()
