"""Micro-batches' sums -> true means over all ranks."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stepfeed.errors import DataError
from stepfeed.torch.losses import Loss
from stepfeed.torch.ranks import Ranks
from stepfeed.torch.tensors import to_device
from stepfeed.torch.work import Pass


class MeanLoss(float):
    """The mean loss over all ranks: a `float`, with the other means beside it.

    Attributes:
        metrics: The loss function's auxiliary losses and metrics, by name.
        no_targets: Whether every label was masked, which makes the loss 0.
    """

    metrics: dict[str, float]
    no_targets: bool


def as_loss(result: Tensor | Loss) -> Loss:
    loss = result if isinstance(result, Loss) else Loss(result)
    if not isinstance(loss.summed, Tensor):
        raise DataError(
            f"the loss function returned {type(loss.summed).__name__}: return the summed loss "
            "as a tensor, or a stepfeed.torch.Loss"
        )
    return loss


def weighted_sum(summed: Tensor, one: Pass, what: str = "the loss") -> Tensor:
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
    if summed.ndim > 1 or len(summed) not in (samples, _rows_or_segments(one.data)):
        raise DataError(
            f"{what} has shape {tuple(summed.shape)} for a micro-batch of {samples} samples: "
            "return its sum, or one sum a sample"
        )
    if one.scale is not None:
        return summed[:samples].sum() * one.scale
    weights = to_device(torch.tensor(one.weights, dtype=summed.dtype), summed.device)
    return (summed[:samples] * weights).sum()


def _rows_or_segments(data: Any) -> int | None:
    """Count a token batch's samples together with the padding that follows them."""
    if not isinstance(data, Mapping) or "input_ids" not in data:
        return None
    return len(data["cu_seq_lens_q"]) - 1 if "cu_seq_lens_q" in data else len(data["input_ids"])


class Tally:
    """Collects this rank's parts of each mean, without waiting for the device."""

    def __init__(self) -> None:
        self._losses: list[Tensor] = []
        self._totals: dict[str, list[Tensor]] = defaultdict(list)
        self._counts: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, loss: Loss, one: Pass) -> Tensor:
        """Count one micro-batch, and return its part of what the step minimizes."""
        objective = weighted_sum(loss.summed, one)
        self._losses.append(objective.detach())
        for name, mean in loss.auxiliary.items():
            if mean.numel() != 1:
                raise DataError(
                    f"auxiliary loss {name!r} has shape {tuple(mean.shape)}: return its mean"
                )
            part = mean.reshape(()).to(objective.dtype) * one.share
            self._totals[name].append(part.detach())
            objective = objective + part
        for name, metric in loss.metrics.items() if len(one.weights) else ():
            if isinstance(metric, tuple):
                total, count = (_as_tensor(number).sum() for number in metric)
                self._counts[name].append(count)
            else:
                total = weighted_sum(_as_tensor(metric), one, f"metric {name!r}")
            self._totals[name].append(total)
        return objective

    def reduce(self, ranks: Ranks) -> tuple[float, dict[str, float]]:
        """Return the mean loss and the named means. Every rank must call this."""
        row = torch.tensor([_add_up(self._losses), len(self._totals)], dtype=torch.float64)
        loss, named = ranks.gather(row).sum(dim=0).tolist()
        if not named:
            return loss, {}
        # By name, since ranks that hold different sources may report different metrics.
        mine = [
            {name: _add_up(parts) for name, parts in kind.items()}
            for kind in (self._totals, self._counts)
        ]
        totals: dict[str, float] = defaultdict(float)
        counts: dict[str, float] = defaultdict(float)
        for theirs in ranks.gather_objects(mine):
            for sums, parts in zip((totals, counts), theirs, strict=True):
                for name, part in parts.items():
                    sums[name] += part
        return loss, {
            name: total / counts.get(name, 1.0)
            for name, total in totals.items()
            if counts.get(name) != 0
        }


def _as_tensor(number: Tensor | float) -> Tensor:
    return (
        number.detach() if isinstance(number, Tensor) else torch.tensor(number, dtype=torch.float64)
    )


def _add_up(parts: list[Tensor]) -> float:
    return sum((float(part) for part in parts), 0.0)
