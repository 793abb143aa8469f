"""Causal attention over all the segments of a row, in one call of torch's FlashAttention."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_CAUSAL = (-1, 0)  # as a window: all tokens to the left, and none to the right


def can_use_varlen(query: Tensor, value: Tensor, options: Mapping[str, Any]) -> bool:
    head_size = query.shape[-1]
    return (
        query.is_cuda
        and torch.version.cuda is not None
        and torch.backends.cuda.is_flash_attention_available()
        and torch.backends.cuda.flash_sdp_enabled()
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
        and _dtype(query) in (torch.float16, torch.bfloat16)
        and head_size == value.shape[-1] <= 128
        and head_size % 8 == 0
        and not options.get("dropout")
        and all(options.get(name) is None for name in ("position_bias", "softcap"))
    )


def causal_varlen(
    query: Tensor, key: Tensor, value: Tensor, boundaries: Tensor, longest: int, scale: float | None
) -> Tensor:
    """Take tensors of (1, heads, width, size), and return one of (1, width, heads, size)."""
    from torch.nn.attention.varlen import varlen_attn

    def by_token(states: Tensor) -> Tensor:
        states = states[0].transpose(0, 1).to(_dtype(query))
        groups = query.shape[1] // states.shape[1]
        return states.repeat_interleave(groups, dim=1) if groups > 1 else states.contiguous()

    edges = boundaries.to(query.device, torch.int32)
    query, key, value = map(by_token, (query, key, value))
    output: Any = varlen_attn(
        query, key, value, edges, edges, longest, longest, scale=scale, window_size=_CAUSAL
    )
    return torch.unsqueeze(output, 0)


def _dtype(query: Tensor) -> torch.dtype:
    """Autocast does not know this kernel, and rotary embeddings leave queries in float32."""
    is_cast = torch.is_autocast_enabled("cuda") and query.dtype != torch.float64
    return torch.get_autocast_dtype("cuda") if is_cast else query.dtype
