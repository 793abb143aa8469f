"""DPO, a classifier and T5 have the loss and the gradient of one big batch."""

import pytest
import torch
from parts.parts_kit import ended, records_of
from training import part_jobs, toys
from training.part_jobs import TASKS

import stepfeed as sf
from stepfeed.torch import (
    Loss,
    accumulate,
    causal_lm_loss,
    evaluate,
    sum_by_sample,
    token_log_probs,
)

DPO, T5 = TASKS["dpo"], TASKS["t5"]


def assert_same(results, expected):
    assert results
    for loss, by_source, gradient in results:
        assert loss == pytest.approx(expected[0], rel=1e-5)
        assert by_source == pytest.approx(expected[1], rel=1e-5)
        assert toys.relative_error(gradient, expected[2]) < 1e-5


@pytest.mark.parametrize("loss_per", ["token", "sample"])
@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_any_budget(task, loss_per):
    assert_same(task.found(task.model(), 11, loss_per), task.expected(11, loss_per))


def test_three_ranks_under_ddp_and_fsdp_with_and_without_fillers(on_ranks):
    for results in on_ranks(3, part_jobs.on_a_rank, (2, 11)):
        assert len(results) == 12
        for (name, _, count), found in results.items():
            assert_same(found, TASKS[name].expected(count))


@pytest.mark.parametrize("layout", DPO.layouts)
def test_evaluate_gives_both_sequences_of_each_pair(layout):
    def loss_fn(model, data):
        losses = DPO.loss_fn(model, data)
        return Loss(losses, metrics={"twice": 2 * losses.sum()}, token_outputs=data["input_ids"])

    loss = evaluate(DPO.model(), DPO.feed(5, layout), loss_fn)
    assert (loss, loss.metrics["twice"] / 2) == pytest.approx([DPO.expected(5)[0]] * 2)
    assert [[side.tolist() for side in pair] for pair in loss.outputs] == [
        [ended(record["prompt"] + record[side]) for side in ("chosen", "rejected")]
        for record in records_of(DPO.field, 5)
    ]


def test_evaluate_gives_each_target():
    def loss_fn(model, data):
        return Loss(causal_lm_loss(model, data), token_outputs=data["labels"])

    outputs = evaluate(T5.model(), T5.feed(5, T5.layouts[2]), loss_fn).outputs
    assert [each.tolist() for each in outputs] == [
        ended(record["target"]) for record in records_of(T5.field, 5)
    ]


@pytest.mark.parametrize("packed", [False, True])
def test_a_loss_that_ignores_the_pairing_is_refused(packed):
    def for_each_sequence(model, data):
        return sum_by_sample(token_log_probs(model, data), data)

    [step] = DPO.feed(4, sf.Layout(999, packed=packed))
    with pytest.raises(sf.StepfeedError, match="would train on the rejected answers too"):
        accumulate(DPO.model(), step, causal_lm_loss)
    with pytest.raises(sf.StepfeedError, match="two sequences have one loss between them"):
        accumulate(DPO.model(), step, for_each_sequence)


def test_a_causal_model_is_refused_sources_and_targets():
    [step] = T5.feed(4, sf.Layout(999))
    with pytest.raises(sf.StepfeedError, match=r"set `field` to \{prompt, completion\}"):
        accumulate(DPO.model(), step, causal_lm_loss)


@pytest.mark.parametrize("loss_per", ["token", "sample"])
def test_a_sample_may_be_several_segments(loss_per):
    class Strict(toys.TinyLM):
        def forward(self, input_ids, position_ids, **others):
            assert "cu_sample_lens" not in others
            return super().forward(input_ids, position_ids)

    def loss_fn(model, data):
        return Loss(causal_lm_loss(model, data), token_outputs=data["input_ids"])

    def in_segments(samples):
        """Cut each sample in two, and end the row with padding."""
        ids = torch.tensor([[token for sample in samples for token in sample] + [0]])
        edges = torch.tensor([0, *map(len, samples)]).cumsum(0).int()
        segments = torch.cat([edges, edges[:-1] + 2, edges[-1:] + 1]).sort().values
        return {
            "input_ids": ids,
            "labels": ids.where(ids > 0, -100).index_fill(1, segments[:-1].long(), -100),
            "position_ids": torch.cat([torch.arange(size) for size in segments.diff()])[None],
            "cu_seq_lens_q": segments,
            "cu_sample_lens": edges,
        }

    samples = {"a": [[1, 2, 3, 4]], "b": [[5, 6, 7, 8, 9, 1]]}
    recipe = sf.Recipe(sources=samples, samples_per_step=2, loss_per=loss_per)
    feed = sf.Feed(recipe, sf.Layout(16, packed=True), collate=in_segments)
    loss = evaluate(Strict(), feed, loss_fn, check_packing=False)
    for name, [ids] in samples.items():
        halves = [{"input_ids": half, "labels": half} for half in (ids[:2], ids[2:])]
        total = toys.big_batch_loss(toys.TinyLM(), halves).item() * (len(ids) - 2)
        assert loss.by_source[name] == pytest.approx(total / (len(ids) - 1))
    assert [each.tolist() for each in loss.outputs] == [*samples["a"], *samples["b"]]


@pytest.mark.parametrize("name", TASKS)
def test_the_trainer_and_lightning_take_the_same_step(name, tmp_path):
    import lightning
    from transformers import TrainingArguments

    from stepfeed.integrations.lightning import FeedModule
    from stepfeed.integrations.transformers import FeedTrainer

    class Module(FeedModule):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1.0)

    task = TASKS[name]
    models, layout = [task.model(), task.model()], task.layouts[-1]
    for part in (part for model in models for part in model.modules()):
        part.train = lambda mode=True, part=part: part  # dropout stays off
        part.training = False
    before = toys.flat(models[0].parameters())
    arguments = TrainingArguments(
        tmp_path, use_cpu=True, report_to=[], optim="sgd", learning_rate=1.0, max_grad_norm=0
    )
    feeds = {"train_dataset": task.feed(7, layout), "eval_dataset": task.feed(7, layout)}
    trainer = FeedTrainer(models[0], arguments, loss_fn=task.loss_fn, **feeds)
    loss, _, gradient = task.expected(7)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss, rel=1e-5)
    trainer.train()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    module = Module(models[1], task.feed(7, layout), task.loss_fn)
    lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet).fit(module)
    for model in models:
        assert toys.relative_error(before - toys.flat(model.parameters()), gradient) < 1e-4
