"""Attention per segment, for Hugging Face models on devices without a variable-length kernel.

Under a dense mask a packed row costs its whole width squared, which is slower than padding.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from stepfeed.errors import SettingError
from stepfeed.torch.models import unwrap

NAME = "stepfeed_sdpa"


class MaskNeededError(SettingError, AttributeError):
    """The model needs the dense mask that attention per segment never builds."""


def attend_per_segment(model: nn.Module) -> None:
    """Make a Hugging Face model attend within each packed sample, at that sample's own cost.

    Padded input and generation run as under "sdpa", and a saved model keeps no trace of this.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    inner: Any = unwrap(model)
    if not can_attend_per_segment(inner):
        raise SettingError(
            f"{type(inner).__name__} is not a Hugging Face model whose attention can be replaced "
            "by 'sdpa': leave it as it is, and see with calibrate whether packing pays"
        )
    # Segments differ in every micro-batch, so each would be compiled anew.
    AttentionInterface.register(NAME, torch.compiler.disable(_attention))
    AttentionMaskInterface.register(NAME, torch.compiler.disable(_mask))
    inner.set_attn_implementation(NAME)


def can_attend_per_segment(model: Any) -> bool:
    return bool(getattr(model, "_supports_sdpa", False) and model._can_set_attn_implementation())


class _UnbuiltMask:
    """The mask of one row. Only the blocks on its diagonal are built, once for all layers."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._arguments = arguments
        self._blocks: dict[tuple[int, int], Tensor | None] = {}

    def __getattr__(self, name: str) -> Any:
        raise MaskNeededError(
            f"this model works on its attention mask itself (it asked for .{name}), "
            "so it cannot attend per segment: leave its attention at 'sdpa'"
        )

    def block(self, start: int, stop: int, device: torch.device) -> Tensor | None:
        """Return the mask of tokens [start, stop), or None if it is plainly causal."""
        from transformers.masking_utils import sdpa_mask

        if (start, stop) not in self._blocks:
            arguments = self._arguments.copy()
            arguments["q_offset"] = arguments["kv_offset"] = start
            arguments["q_length"] = arguments["kv_length"] = stop - start
            mask = sdpa_mask(**arguments)
            causal = mask is not None and torch.equal(mask, torch.ones_like(mask).tril_())
            self._blocks[start, stop] = None if causal else mask
        block = self._blocks[start, stop]
        return None if block is None else block.to(device)  # `device_map` spreads the layers


def _mask(**arguments: Any) -> Tensor | _UnbuiltMask | None:
    from transformers.masking_utils import sdpa_mask

    may_be_packed = (
        arguments["batch_size"] == 1
        and arguments["q_length"] == arguments["kv_length"]
        and arguments.get("attention_mask") is None
        and not arguments.get("allow_is_causal_skip", True)
        and not arguments.get("allow_is_bidirectional_skip")
    )
    return _UnbuiltMask(arguments) if may_be_packed else sdpa_mask(**arguments)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    rows, _, width, _ = query.shape
    boundaries = options.get("cu_seq_lens_q")
    edges = [0, width] if boundaries is None else sorted(set(boundaries.tolist()))
    unbuilt = isinstance(attention_mask, _UnbuiltMask)
    if rows > 1 or not edges[-1] == width == key.shape[2] or (len(edges) == 2 and not unbuilt):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)

    # Splitting has one backward step; each slice would make a gradient as wide as the row.
    sizes = [stop - start for start, stop in pairwise(edges)]
    pieces = zip(*(whole.split(sizes, dim=2) for whole in (query, key, value)), strict=True)
    outputs = []
    for (start, stop), (queries, keys, values) in zip(pairwise(edges), pieces, strict=True):
        own = options.copy()
        own["position_bias"] = _block(options.get("position_bias"), start, stop)
        if unbuilt:
            mask, own["is_causal"] = attention_mask.block(start, stop, query.device), True
        else:
            mask = _block(attention_mask, start, stop)
        outputs.append(sdpa_attention_forward(module, queries, keys, values, mask, **own)[0])
    return torch.cat(outputs, dim=1), None


def _block(square: Tensor | None, start: int, stop: int) -> Tensor | None:
    return None if square is None else square[..., start:stop, start:stop]
