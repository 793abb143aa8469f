"""A `LightningModule` that trains and validates on feeds."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from types import SimpleNamespace
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from lightning.pytorch.strategies.xla import XLAStrategy
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from stepfeed.errors import SettingError, StateError
from stepfeed.feed.feed import Feed
from stepfeed.feed.step import Step
from stepfeed.integrations._run import Run, packing_context
from stepfeed.torch import accumulate, causal_lm_loss, evaluate
from stepfeed.torch.evaluation import rewound
from stepfeed.torch.language_models import refuse_classes
from stepfeed.torch.losses import LossFunction

__all__ = ["FeedModule"]

STATE_KEY = "stepfeed"


class FeedModule(LightningModule):
    """Trains `model` on `feed`, one Lightning step for each of the feed's.

    Subclass it with a `configure_optimizers`, and call `trainer.fit(module)` without loaders.
    Call `super()` in any hook that you override. In batch hooks, `batch.step` is the `Step`.

    Args:
        loss_fn: As for `stepfeed.torch.accumulate`. Its metrics are logged.
        val_feed: Evaluated whole at each validation, and logged as `val_loss`.
        max_grad_norm: Clips the step's gradient. Lightning's `gradient_clip_val` cannot.
        check_packing: As for `stepfeed.torch.accumulate`.
        reset: The sources that start afresh on resuming, as in `Feed.load_state_dict`.
    """

    def __init__(
        self,
        model: nn.Module,
        feed: Feed,
        loss_fn: LossFunction = causal_lm_loss,
        *,
        val_feed: Feed | None = None,
        max_grad_norm: float | None = None,
        check_packing: bool = True,
        reset: Collection[str] = (),
    ) -> None:
        super().__init__()
        if not isinstance(feed, Feed) or not isinstance(val_feed, Feed | None):
            raise SettingError("feed and val_feed must be Feeds: make the data a recipe's source")
        self.automatic_optimization = False
        self.model = model
        self.feed = feed
        self.val_feed = val_feed
        self._loss_fn = loss_fn
        self._max_grad_norm = max_grad_norm
        self._check_packing = check_packing
        self._reset = reset
        self._loader: _Loader | None = None

    def train_dataloader(self) -> Any:
        # Steps alone end the run, so that a finished one can be resumed and extended.
        loader, loop = self._current_loader(), self.trainer.fit_loop
        loop.max_epochs, loop.epoch_loop.max_steps = -1, len(loader)
        return loader

    def _current_loader(self) -> "_Loader":
        if self._loader is None or self._loader.trainer is not self.trainer:
            _check_trainer(self.trainer)
            self._loader = _Loader(Run(self.feed, self.trainer.max_steps), self.trainer)
        return self._loader

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._trainer is not None and self.trainer.state.fn == "fit":
            run = self._current_loader().run
            run.resume(checkpoint["global_step"], checkpoint.get(STATE_KEY), self._reset)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._loader is not None and self._loader.trainer is self.trainer:
            checkpoint[STATE_KEY] = self._loader.run.state_after(self.global_step)

    def on_train_start(self) -> None:
        if self.trainer.train_dataloader is not self._loader:
            raise SettingError("a FeedModule trains on its feed: call fit without data loaders")
        if len(self.trainer.optimizers) != 1:
            raise SettingError("configure_optimizers must return exactly one optimizer")
        for config in self.trainer.lr_scheduler_configs:
            if self.feed.recipe.lr is not None:
                raise SettingError("both the recipe's lr and a scheduler are given: remove one")
            if isinstance(config.scheduler, ReduceLROnPlateau):
                raise SettingError("ReduceLROnPlateau is never stepped: use a schedule of steps")

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        step: Step = batch.step
        if step.index != self.global_step:
            raise StateError(
                f"Lightning is at step {self.global_step:,}, and the feed at {step.index:,}: "
                "call super() in each of FeedModule's hooks that you override"
            )
        refuse_classes(step, self._loss_fn)
        optimizer: Any = self.optimizers()
        whole: Any = self.trainer.strategy.model
        backward = self.manual_backward
        with packing_context(self.model, self.feed, self._check_packing):
            loss = accumulate(
                whole, step, self._loss, optimizer, backward=backward, check_packing=False
            )
        lr = float(optimizer.param_groups[0]["lr"])
        optimizer.step()
        optimizer.zero_grad()
        for config in self.trainer.lr_scheduler_configs:
            self.lr_scheduler_step(config.scheduler, None)

        self.log("loss", float(loss), prog_bar=True, batch_size=len(step.samples))
        numbers = {**step.metrics, **loss.metrics, "lr": lr}
        self.log_dict({k: float(v) for k, v in numbers.items()}, batch_size=len(step.samples))
        return {"loss": torch.tensor(float(loss))}

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Clip here, since only now has a gradient scaler been undone."""
        if self._max_grad_norm is not None:
            self.clip_gradients(optimizer, self._max_grad_norm, "norm")

    def val_dataloader(self) -> Any:
        """One item, for which `validation_step` runs the whole feed."""
        return [] if self.val_feed is None else range(1)

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        if self.val_feed is None:
            raise SettingError("a FeedModule validates on a feed: pass val_feed, not a data loader")
        trainer = self.trainer
        limit = trainer.num_sanity_val_steps if trainer.sanity_checking else None
        if limit is None and isinstance(trainer.limit_val_batches, int):
            limit = trainer.limit_val_batches
        whole: Any = trainer.strategy.model
        with (
            rewound(self.val_feed),
            packing_context(self.model, self.val_feed, self._check_packing),
        ):
            steps = islice(self.val_feed, limit if isinstance(limit, int) else None)
            loss = evaluate(whole, steps, self._loss, check_packing=False)
        means = {f"val_{name}": mean for name, mean in {**loss.metrics, "loss": loss}.items()}
        self.log_dict({k: float(v) for k, v in means.items()}, batch_size=1, sync_dist=True)

    def _loss(self, _wrapped: nn.Module, data: Any) -> Any:
        """Lightning is already inside its wrapper's forward pass, so call the model itself."""
        return self._loss_fn(self.model, self.trainer.precision_plugin.convert_input(data))


@dataclass(eq=False)
class _Loader:
    """It has a length, without which Lightning would take each step before it is due."""

    run: Run
    trainer: Any

    def __len__(self) -> int:
        return len(self.run)

    def __iter__(self) -> Iterator[SimpleNamespace]:
        for step in self.run:
            self.trainer.fit_loop.epoch_loop.max_steps = self.run.total  # `set_weights` may move it
            yield SimpleNamespace(step=step)  # Lightning would take a bare Step apart to convert it
        self.trainer.should_stop = True

    # The module saves the state, as Lightning may build its loader before it loads a checkpoint.
    # These two tell Lightning that the loader resumes.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def _check_trainer(trainer: Any) -> None:
    """Refuse the settings that a feed would silently ignore, or be changed by."""
    if isinstance(trainer.strategy, DeepSpeedStrategy | FSDPStrategy | XLAStrategy):
        raise SettingError(
            f"FeedModule does not support {type(trainer.strategy).__name__}: "
            "use one device, 'ddp' or ModelParallelStrategy"
        )
    whole_feed = isinstance(trainer.limit_train_batches, float) and trainer.limit_train_batches == 1
    in_use = {
        "max_epochs": trainer.max_epochs not in (None, -1, 1, 1000),  # 1000 stands for "not given"
        "min_epochs": trainer.min_epochs,
        "overfit_batches": trainer.overfit_batches,
        "limit_train_batches": not whole_feed and not trainer.fast_dev_run,
    }
    if given := [name for name, used in in_use.items() if used]:
        raise SettingError(
            f"remove {' and '.join(given)} from the Trainer: the recipe's steps, or each source's "
            "epochs, end the run, and max_steps stops it early"
        )
    if trainer.check_val_every_n_epoch not in (None, 1):
        raise SettingError(
            "a feed is one epoch to Lightning, so check_val_every_n_epoch would never validate: "
            "set val_check_interval to a number of steps"
        )
