"""Learning rates: set one on an optimizer, or follow a schedule as a torch scheduler."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from stepfeed.errors import SettingError


def set_lr(optimizer: Optimizer, lr: float) -> None:
    """Give the first parameter group the rate `lr`, and the others theirs in proportion.

    The proportions are those that the optimizer was built with. They are kept under torch's
    own key, `initial_lr`, so they outlast a rate of zero and go into `optimizer.state_dict()`.

    >>> trunk, head = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    >>> optimizer = torch.optim.SGD([{"params": trunk}, {"params": head, "lr": 4.0}], lr=1.0)
    >>> set_lr(optimizer, 0.0)
    >>> set_lr(optimizer, 0.5)
    >>> [group["lr"] for group in optimizer.param_groups]
    [0.5, 2.0]
    """
    for group, rate in zip(optimizer.param_groups, _group_rates(optimizer, lr), strict=True):
        if isinstance(group["lr"], torch.Tensor):
            group["lr"].fill_(rate)  # a compiled or captured optimizer holds on to this tensor
        else:
            group["lr"] = rate


def _group_rates(optimizer: Optimizer, lr: float) -> list[float]:
    built_with = [
        float(group.setdefault("initial_lr", float(group["lr"])))
        for group in optimizer.param_groups
    ]
    # A group built with a rate of zero is frozen, unless all were.
    first = next((rate for rate in built_with if rate), None)
    return [float(lr) * (rate / first if first else 1.0) for rate in built_with]


class ScheduleLR(LRScheduler):
    """A torch scheduler that follows `schedule`, any function from the step to the rate.

    >>> optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    >>> scheduler = ScheduleLR(optimizer, lambda step: 0.5**step)
    >>> optimizer.step()
    >>> scheduler.step()
    >>> scheduler.get_last_lr()
    [0.5]
    """

    def __init__(self, optimizer: Optimizer, schedule: Callable[[int], float]) -> None:
        if getattr(schedule, "unit", "steps") != "steps":
            raise SettingError(
                "a torch scheduler counts steps, and this schedule counts tokens: "
                "make it the recipe's lr, and pass the optimizer to accumulate"
            )
        self.schedule = schedule
        super().__init__(optimizer)

    def get_lr(self) -> list[float | torch.Tensor]:
        return [*_group_rates(self.optimizer, self.schedule(self.last_epoch))]

    def state_dict(self) -> dict[str, Any]:
        """The step alone, so that a run can resume under another schedule."""
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["last_epoch"]
        set_lr(self.optimizer, self.schedule(self.last_epoch))
        self._last_lr = self.get_lr()
