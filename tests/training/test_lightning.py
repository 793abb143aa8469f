"""Lightning in one process."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, XLAStrategy
from training import toys
from training.resume_jobs import (
    HELD_OUT,
    MAX_NORM,
    STEPS,
    Module,
    assert_static_weights,
    feed_by_tokens,
    growing_feed,
    held_out_feed,
    lightning_trainer,
    rate,
    recipe,
    static_run,
)

import stepfeed as sf

PACKED = sf.Layout(64, packed=True)

pytestmark = pytest.mark.filterwarnings("error:.*dataloader is not resumable")


def module(kind=Module, feed=None, model=None, **options):
    feed = feed or sf.Feed(recipe(), PACKED)
    return kind(model or toys.tiny_hf(), feed, max_grad_norm=MAX_NORM, **options)


def logged(logger, name):
    with Path(logger.log_dir, "metrics.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]


def test_the_logs_are_true(tmp_path):
    trained, logger = module(val_feed=held_out_feed(PACKED)), CSVLogger(tmp_path)
    options = {"logger": logger, "log_every_n_steps": 1, "val_check_interval": 3}
    lightning_trainer(tmp_path, **options).fit(trained)
    assert_static_weights(trained)
    assert logged(logger, "loss") == pytest.approx(static_run()[1])
    assert logged(logger, "lr") == pytest.approx([rate(step) for step in range(STEPS)])
    assert logged(logger, "tokens") == [step.tokens for step in sf.Feed(recipe())]
    assert logged(logger, "val_loss")[:2] == pytest.approx([static_run(n)[2] for n in (3, 6)])
    [metrics] = lightning_trainer(tmp_path).validate(trained, verbose=False)
    assert metrics == {"val_loss": pytest.approx(static_run()[2])}


class AsksForTheLength(Module):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches == self.feed.recipe.steps
        return super().configure_optimizers()


def test_a_run_is_stopped_finished_and_extended(tmp_path):
    path = tmp_path / "last.ckpt"
    (trainer := lightning_trainer(tmp_path, max_steps=2)).fit(module())
    for steps in (STEPS, STEPS, 9):
        trainer.save_checkpoint(path)
        trained = module(AsksForTheLength, sf.Feed(recipe(steps=steps), PACKED))
        (trainer := lightning_trainer(tmp_path)).fit(trained, ckpt_path=path)
        assert_static_weights(trained, steps)


def test_a_run_ends_by_its_tokens_under_weights_that_a_callback_sets(tmp_path):
    def steer(trainer, trained, outputs, batch, index):
        tokens.append(batch.step.tokens)
        if batch.step.index == 1:
            trained.feed.set_weights({"g/long": 0, "g/short": 1})

    tokens, callbacks = [], [LambdaCallback(on_train_batch_end=steer)]
    lightning_trainer(tmp_path, callbacks=callbacks).fit(module(feed=feed_by_tokens()))
    assert tokens == [16, 16, 4, 4, 4, 4]


def test_a_resume_from_every_step_validates_and_ends_the_same(tmp_path):
    every_step = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    options = {"val_check_interval": 2, "max_epochs": 1}
    trainer = lightning_trainer(
        tmp_path, enable_checkpointing=True, callbacks=every_step, **options
    )
    trainer.fit(first := module(val_feed=held_out_feed(None)))
    for step in range(1, STEPS + 1):
        trained = module(val_feed=held_out_feed(None))
        lightning_trainer(tmp_path, **options).fit(
            trained, ckpt_path=tmp_path / f"step={step}.ckpt"
        )
        torch.testing.assert_close(trained.state_dict(), first.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_in_the_middle_of_a_step_loses_no_step(tmp_path):
    def fail(trainer, *_):
        if trainer.global_step == 2:
            raise MemoryError

    callbacks = [OnExceptionCheckpoint(tmp_path, "failed"), LambdaCallback(on_after_backward=fail)]
    with pytest.raises(MemoryError):
        lightning_trainer(tmp_path, enable_checkpointing=True, callbacks=callbacks).fit(module())
    lightning_trainer(tmp_path).fit(trained := module(), ckpt_path=tmp_path / "failed.ckpt")
    assert_static_weights(trained)


class Scheduled(Module):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=1.0)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def test_a_finite_feed_is_run_once_under_a_torch_scheduler(tmp_path):
    feed, logger = (
        sf.Feed(sf.Recipe(sources={"a": HELD_OUT}, samples_per_step=3)),
        CSVLogger(tmp_path),
    )
    lightning_trainer(tmp_path, logger=logger, log_every_n_steps=1).fit(module(Scheduled, feed))
    assert logged(logger, "lr") == [1, 0.5, 0.25, 0.125]
    assert logged(logger, "samples") == [3, 3, 3, 1]


@pytest.mark.parametrize(("precision", "tolerance"), [("64-true", 1e-5), ("bf16-mixed", 1e-2)])
def test_other_precisions(tmp_path, precision, tolerance):
    trainer = lightning_trainer(tmp_path, precision=precision)
    trainer.fit(module())
    assert trainer.callback_metrics["loss"] == pytest.approx(static_run()[1][-1], rel=tolerance)


def test_clipping_comes_after_a_gradient_scaler_is_undone(tmp_path):
    class Descends(Module):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    scaler = torch.amp.GradScaler("cpu", init_scale=256)
    precision, trained = MixedPrecision("16-mixed", "cpu", scaler), module(Descends)
    before = toys.flat(trained.parameters())
    lightning_trainer(tmp_path, plugins=precision, max_steps=1).fit(trained)
    moved = np.linalg.norm(toys.flat(trained.parameters()) - before)
    assert moved == pytest.approx(rate(0) * MAX_NORM, rel=1e-3)


def test_no_step_of_a_growing_log_is_taken_early(tmp_path):
    trained = module(feed=growing_feed(tmp_path / "log"))
    with pytest.raises(sf.StepfeedError, match="give the recipe `steps`, or the trainer"):
        lightning_trainer(tmp_path).fit(trained)
    (trainer := lightning_trainer(tmp_path, max_steps=3)).fit(trained)
    assert trainer.global_step == 3


def test_a_fast_dev_run_takes_one_step(tmp_path):
    trained = module(val_feed=held_out_feed(None))
    lightning_trainer(tmp_path, fast_dev_run=True).fit(trained)
    assert_static_weights(trained, 1)


@pytest.mark.parametrize(
    "setting",
    [
        {"max_epochs": 3},
        {"min_epochs": 2},
        {"overfit_batches": 2},
        {"limit_train_batches": 1},
        {"check_val_every_n_epoch": 2},
        {"max_steps": 8},
        {"accumulate_grad_batches": 2},
        {"gradient_clip_val": 1.0},
    ],
    ids=str,
)
def test_a_setting_that_would_silently_change_the_run_is_refused(tmp_path, setting):
    [name] = setting
    with pytest.raises(Exception, match=name):
        lightning_trainer(tmp_path, **setting).fit(module())


@pytest.mark.parametrize("kind", [DeepSpeedStrategy, FSDPStrategy, XLAStrategy])
def test_other_kinds_of_parallelism_are_refused(tmp_path, kind):
    trained = module()
    trained.trainer = lightning_trainer(tmp_path)
    trained.trainer.strategy.__class__ = kind  # building one needs its hardware
    with pytest.raises(sf.StepfeedError, match=f"does not support {kind.__name__}"):
        trained.train_dataloader()


def test_misuse_is_refused(tmp_path):
    class Forgetful(Module):
        def on_load_checkpoint(self, checkpoint):
            pass

    (trainer := lightning_trainer(tmp_path, max_steps=2)).fit(module())
    trainer.save_checkpoint(path := tmp_path / "two.ckpt")
    for trained, options, words in [
        (module(Scheduled), {}, "both the recipe's lr and a scheduler"),
        (module(), {"train_dataloaders": sf.Feed(recipe())}, "without data loaders"),
        (module(model=toys.tiny_hf("bloom")), {}, "BloomForCausalLM leaks"),
        (module(Forgetful), {"ckpt_path": path}, r"call super\(\)"),
    ]:
        with pytest.raises(sf.StepfeedError, match=words):
            lightning_trainer(tmp_path).fit(trained, **options)
