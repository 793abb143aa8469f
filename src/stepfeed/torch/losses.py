"""What a loss function returns, and the loss of a causal language model."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stepfeed._types import IGNORED
from stepfeed.errors import DataError, SettingError
from stepfeed.torch.models import unwrap
from stepfeed.torch.tensors import to_device, widened


@dataclass(eq=False)
class Loss:
    """What a loss function returns when one tensor is not enough.

    Attributes:
        summed: The micro-batch's summed loss, or one summed loss a sample.
        auxiliary: Losses that are already means over the micro-batch. Each is weighted by the
            micro-batch's share of the step's tokens, trained on, and reported under its name.
        metrics: Numbers that are only reported. One that is summed like the loss is averaged
            like the loss; a pair `(total, count)` gives all totals over all counts.
        outputs: One item a sample, for `evaluate` to hand back.
        token_outputs: In place of `outputs`, a tensor that starts with the shape of `input_ids`.
            `evaluate` hands back each sample's part, without padding.
    """

    summed: Tensor
    _: KW_ONLY
    auxiliary: Mapping[str, Tensor] = field(default_factory=dict)
    metrics: Mapping[str, Tensor | float | tuple[Tensor | float, Tensor | float]] = field(
        default_factory=dict
    )
    outputs: Sequence[Any] | Tensor | None = None
    token_outputs: Tensor | None = None

    def __post_init__(self) -> None:
        if self.outputs is not None and self.token_outputs is not None:
            raise SettingError("a Loss takes outputs or token_outputs, not both")


LossFunction = Callable[[Any, Any], Tensor | Loss]


def call_loss(
    loss_fn: LossFunction,
    model: nn.Module,
    data: Any,
    device: torch.device,
    autocast: torch.dtype | None,
) -> Loss:
    """Run a loss function on one micro-batch."""
    with autocasting(device, autocast):
        result = loss_fn(model, to_device(data, device))
    loss = result if isinstance(result, Loss) else Loss(result)
    if not isinstance(loss.summed, Tensor):
        raise DataError(
            f"the loss function returned {type(loss.summed).__name__}: return the summed loss "
            "as a tensor, or a stepfeed.torch.Loss"
        )
    if _is_mean_of_targets(loss.summed):
        warnings.warn(
            "the loss function returned a mean over the micro-batch, so the gradient is too small "
            "and depends on the Layout: return the sum, with reduction='sum', or with "
            "num_items_in_batch=1 for a Hugging Face model",
            stacklevel=3,
        )
    return loss


def autocasting(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise SettingError(f"autocast must be a dtype such as torch.bfloat16, not {dtype!r}")
    return torch.autocast(device.type, dtype) if dtype else nullcontext()


def _is_mean_of_targets(loss: Tensor) -> bool:
    """Autograd records a loss's reduction: 0 is none, 1 the mean, and 2 the sum."""
    node: Any = loss.grad_fn
    return node is not None and node.name().startswith("NllLoss") and node._saved_reduction == 1


def causal_lm_loss(model: nn.Module, data: Mapping[str, Any]) -> Tensor | Loss:
    """Return each sample's summed next-token cross-entropy, padded or packed.

    The model is given those of `data`'s fields that its `forward` takes, and returns logits or
    an object with `.logits`. A mixture of experts' balancing loss is added as an auxiliary one.
    """
    if not isinstance(data, Mapping) or not {"input_ids", "labels"} <= data.keys():
        found = list(data) if isinstance(data, Mapping) else type(data).__name__
        raise DataError(
            f"causal_lm_loss needs a dict with input_ids and labels, not {found}: "
            "use token samples and the default collate, or a loss function of your own"
        )
    output = run_model(model, data)
    logits = logits_of(output)
    if logits.shape[:2] != data["labels"].shape:
        raise DataError(
            f"the model returned logits of shape {tuple(logits.shape)} for labels of shape "
            f"{tuple(data['labels'].shape)}: return (rows, width, vocabulary), for every token"
        )
    # Shifting the labels, not the logits, saves a copy of the largest tensor there is.
    next_tokens = functional.pad(data["labels"][:, 1:], (0, 1), value=IGNORED)
    token_losses = functional.cross_entropy(
        logits.flatten(0, 1).to(torch.promote_types(logits.dtype, torch.float32)),
        next_tokens.flatten(),
        ignore_index=IGNORED,
        reduction="none",
    )
    summed = sum_by_sample(token_losses.view_as(next_tokens), data)
    if isinstance(balance := getattr(output, "aux_loss", None), Tensor):
        config = getattr(unwrap(model), "config", None)
        coefficient = getattr(config, "router_aux_loss_coef", 1.0)
        return Loss(summed, auxiliary={"aux_loss": coefficient * balance})
    return summed


def sum_by_sample(values: Tensor, data: Mapping[str, Any]) -> Tensor:
    """Add up `values`, shaped like `input_ids`, for each sample of a padded or packed batch.

    Mask the padding first. Where a packed row ends in padding, that has the last entry. The sums
    are float32 or wider, or int64.

    >>> packed = {"cu_seq_lens_q": torch.tensor([0, 3, 4, 6])}
    >>> sum_by_sample(torch.ones(1, 6), packed)
    tensor([3., 1., 2.])
    """
    # A running sum stalls in bfloat16, and is an "or" of booleans.
    values = widened(values) if values.is_floating_point() or values.is_complex() else values.long()
    if "cu_seq_lens_q" not in data:
        return values.sum(dim=1)
    ends, values = data["cu_seq_lens_q"][1:].to(values.device), values.flatten()
    places = torch.arange(len(values), dtype=ends.dtype, device=values.device)
    return values.new_zeros(len(ends)).index_add(
        0, torch.bucketize(places, ends, right=True), values
    )


def run_model(model: nn.Module, data: Mapping[str, Any]) -> Any:
    """Call the model on the fields that it takes, without labels and with its cache off."""
    names, takes_any = _arguments(type(unwrap(model)).forward)
    # With a cache, Hugging Face models ignore the boundaries between packed samples.
    offered = {**data, "use_cache": False}
    offered.pop("labels", None)
    inputs = {name: value for name, value in offered.items() if takes_any or name in names}
    if names and "input_ids" not in names and names[0] not in offered:
        inputs.pop("input_ids", None)
        return model(data["input_ids"], **inputs)
    return model(**inputs)


def logits_of(output: Any) -> Tensor:
    if isinstance(output, tuple) and output and not hasattr(output, "logits"):
        output = output[0]
    logits = output.get("logits") if isinstance(output, dict) else getattr(output, "logits", output)
    if not isinstance(logits, Tensor) or logits.ndim != 3:
        found = (
            f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else type(output).__name__
        )
        raise DataError(
            "the model must return logits of shape (rows, width, vocabulary), "
            f"or an object that has them as .logits, not {found}"
        )
    return logits


@lru_cache(maxsize=64)
def _arguments(forward: Callable[..., Any]) -> tuple[list[str], bool]:
    """Return the names that a `forward` method takes, and whether it takes any other too."""
    _self, *parameters = inspect.signature(forward).parameters.values()
    names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return names, any(p.kind is p.VAR_KEYWORD for p in parameters)
