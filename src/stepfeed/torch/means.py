"""Micro-batches' sums -> true means over all ranks."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepfeed._types import Floats
from stepfeed.errors import DataError
from stepfeed.torch.losses import Loss
from stepfeed.torch.ranks import Ranks
from stepfeed.torch.tensors import to_device
from stepfeed.torch.work import Pass, Work


class MeanLoss(float):
    """The mean loss over all ranks: a `float`, with the other results beside it.

    Attributes:
        metrics: The loss function's auxiliary losses and metrics, by name.
        no_targets: Whether every label was masked, which makes the loss 0.
        samples: How many samples were counted, on all ranks.
        outputs: From `evaluate`, each sample's output in the data's own order.
    """

    metrics: dict[str, float]
    no_targets: bool
    samples: int
    outputs: list[Any]


# Or a checkpoint that holds a loss could not be loaded.
torch.serialization.add_safe_globals([MeanLoss])


class Fractions:
    """Means, each kept as (total, count) so that those of several steps can be added."""

    def __init__(self) -> None:
        self.loss = np.zeros(2)
        self.named: dict[str, Floats] = defaultdict(lambda: np.zeros(2))
        self.samples = 0

    def divide(self) -> MeanLoss:
        total, count = self.loss
        result = MeanLoss(total / count if count else 0.0)
        result.no_targets, result.samples, result.outputs = not count, self.samples, []
        result.metrics = {
            name: float(total / count) for name, (total, count) in self.named.items() if count
        }
        return result


class Tally:
    """Collects this rank's parts of one step's means, without waiting for the device."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self._losses: list[Tensor] = []
        self._parts: dict[tuple[str, str], list[Tensor]] = defaultdict(list)  # by name and kind
        self._samples = self._samples_with_targets = 0
        self._per_sample = False

    def add(self, loss: Loss, one: Pass) -> Tensor:
        """Count one micro-batch, and return its part of what the step minimizes."""
        objective = _weighted_sum(loss.summed, one, "the loss")
        self._losses.append(objective.detach())
        self._samples += len(one.weights)
        self._samples_with_targets += int(np.count_nonzero(one.weights))
        self._per_sample |= one.scale is None

        share = int(one.sizes.sum()) / max(self._work.tokens, 1)
        for name, mean in loss.auxiliary.items():
            if not isinstance(mean, Tensor) or mean.numel() != 1:
                raise DataError(f"auxiliary loss {name!r} must be a tensor of one number, its mean")
            part = mean.reshape(()).to(objective.dtype) * share
            self._parts[name, "like tokens"].append(part.detach())
            objective = objective + part

        for name, metric in loss.metrics.items() if len(one.weights) else ():
            if isinstance(metric, tuple):
                total, count = metric
                self._parts[name, "total"].append(_as_tensor(total).sum())
                self._parts[name, "count"].append(_as_tensor(count).sum())
            else:
                part = _weighted_sum(_as_tensor(metric), one, f"metric {name!r}")
                self._parts[name, "like the loss"].append(part)
        return objective

    def reduce(self, ranks: Ranks, into: Fractions) -> Fractions:
        """Add the parts of all ranks to `into`. Every rank must call this."""
        counts = [self._samples, self._samples_with_targets, self._per_sample, len(self._parts)]
        row = torch.tensor([_add_up(self._losses), *counts], dtype=torch.float64)
        loss, samples, with_targets, per_sample, any_named = ranks.gather(row).sum(dim=0).tolist()
        terms = with_targets if per_sample else self._work.targets
        into.loss += (loss * terms, terms)
        into.samples += int(samples)
        if not any_named:
            return into

        # By name, since ranks that hold different sources may report different metrics.
        sums: dict[tuple[str, str], float] = defaultdict(float)
        mine = {key: _add_up(parts) for key, parts in self._parts.items()}
        for theirs in ranks.gather_objects(mine):
            for key, part in theirs.items():
                sums[key] += part
        tokens = self._work.tokens
        for (name, kind), value in sorted(sums.items()):
            into.named[name] += {
                "like the loss": (value * terms, terms),
                "like tokens": (value * tokens, tokens),
                "total": (value, 0),
                "count": (0, value),
            }[kind]
        return into


def _weighted_sum(summed: Tensor, one: Pass, what: str) -> Tensor:
    """Return a micro-batch's part of the step's mean, from one sum or from one a sample."""
    summed = summed.to(torch.promote_types(summed.dtype, torch.float32))
    samples = len(one.weights)
    if not samples:
        return summed.sum() * 0.0  # a filler: backward must still reach every parameter
    if summed.ndim == 0:
        if one.scale is None:
            raise DataError(
                f"{what} is one number, but under loss_per='sample' each sample has its own "
                "weight: return one sum a sample, as sum_by_sample(token_losses, data) does"
            )
        return summed * one.scale
    if summed.ndim > 1 or not has_one_a_sample(summed, one):
        raise DataError(
            f"{what} has shape {tuple(summed.shape)} for a micro-batch of {samples} samples: "
            "return its sum, or one sum a sample"
        )
    if one.scale is not None:
        return summed[:samples].sum() * one.scale
    weights: Tensor = to_device(torch.tensor(one.weights, dtype=summed.dtype), summed.device)
    return (summed[:samples] * weights).sum()


def has_one_a_sample(items: Any, one: Pass) -> bool:
    """Say whether there is an item for each sample, and at most one for each row of padding."""
    data, samples = one.data, len(one.weights)
    if len(items) <= samples or not isinstance(data, Mapping) or "input_ids" not in data:
        return len(items) == samples
    room = len(data["cu_seq_lens_q"]) - 1 if "cu_seq_lens_q" in data else len(data["input_ids"])
    return len(items) == room


def _as_tensor(number: Tensor | float) -> Tensor:
    if isinstance(number, Tensor):
        return number.detach()
    return torch.tensor(number, dtype=torch.float64)


def _add_up(parts: list[Tensor]) -> float:
    return sum((float(part) for part in parts), 0.0)
