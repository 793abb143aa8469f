"""The check that a model keeps the samples of a packed row apart."""

import numpy as np
import torch
from torch import Tensor, nn

from stepfeed.batching.micro_batch import attention_arguments
from stepfeed.errors import SettingError
from stepfeed.torch.evaluation import evaluating
from stepfeed.torch.losses import logits_of, run_model
from stepfeed.torch.ranks import Ranks, unwrap
from stepfeed.torch.tensors import to_device

LENGTH = 8  # of each of the three trial samples


class LeakError(SettingError):
    """A sample's output depends on what is packed before it."""


def check_packing(model: nn.Module) -> None:
    """Refuse a model whose logits for a sample depend on the others in its packed row.

    Such a leak barely moves the loss, yet it changes the gradient by tens of percent. The check
    is four short forward passes, and changes nothing. Under FSDP, call it on every rank.
    """
    with evaluating(model):
        # How much the samples sway each other when they are meant to sets the scale.
        joined = max(_changes_when_swapped(model, [0, 3 * LENGTH]))
        first, middle, last = _changes_when_swapped(model, [0, LENGTH, 2 * LENGTH, 3 * LENGTH])
    rounding = _rounding_allowance(model)
    # The middle sample stays in place, so it meets the very same arithmetic, unless it shares
    # experts' batches with the others. That finds the faint leak of a new convolution too.
    has_experts = any("expert" in name for name, _ in model.named_parameters())
    if max(first, last) > joined * rounding or middle > joined * (
        rounding if has_experts else 1e-5
    ):
        raise LeakError(
            f"{type(unwrap(model)).__name__} leaks between packed samples: a sample's logits "
            "depend on the one before it. Use a Layout with packed=False, or make the model "
            "follow position_ids and attend only within cu_seq_lens_q"
        )


def trial_tokens(model: nn.Module, count: int) -> Tensor:
    """Return varied tokens that any model knows, without touching the global generator."""
    tables = [part.num_embeddings for part in model.modules() if isinstance(part, nn.Embedding)]
    known = max(min(tables, default=2), 2)
    return torch.randint(known, (count,), generator=torch.Generator().manual_seed(0))


def _changes_when_swapped(model: nn.Module, boundaries: list[int]) -> list[float]:
    """Swap the first and last third of a row, and return how far each third's logits move."""
    device = Ranks(model).device
    thirds = trial_tokens(model, 3 * LENGTH).view(3, LENGTH)
    arguments = attention_arguments(np.array(boundaries, np.int32))

    def logits(ids: Tensor) -> Tensor:
        data = to_device({"input_ids": ids.reshape(1, -1), **arguments}, device)
        output = logits_of(run_model(unwrap(model), data))
        return output.reshape(3, LENGTH, -1).float().nan_to_num(neginf=0.0)

    moved: Tensor = (logits(thirds) - logits(thirds.flip(0)).flip(0)).norm(dim=2)
    return moved.amax(dim=1).tolist()


def _rounding_allowance(model: nn.Module) -> float:
    """Return the part of a full leak that rounding alone can imitate."""
    device = Ranks(model).device.type
    halved = torch.is_autocast_enabled(device) or any(
        weight.element_size() < 4 for weight in model.parameters()
    )
    # Accelerators may multiply float32 matrices at a lower precision.
    return 0.1 if halved else 1e-3 if device == "cpu" else 1e-2
