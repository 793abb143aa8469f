"""Collated data -> tensors on the model's device."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def to_device(data: Any, device: torch.device) -> Any:
    """Move the arrays and tensors in nested dicts, lists and tuples, and whatever has `.to`.

    >>> to_device({"ids": np.arange(2), "names": ["a", "b"]}, torch.device("cpu"))
    {'ids': tensor([0, 1]), 'names': ['a', 'b']}
    """
    if isinstance(data, np.ndarray) and data.dtype.kind in "biufc":
        data = torch.from_numpy(np.require(data, requirements=["C", "W"]))
    if isinstance(data, torch.Tensor):
        if device.type == "cuda" and data.is_cpu:
            # Only from pinned memory can the copy overlap the micro-batch before it.
            return data.pin_memory().to(device, non_blocking=True)
        return data.to(device)
    if isinstance(data, Mapping):
        return {key: to_device(value, device) for key, value in data.items()}
    if isinstance(data, tuple) and hasattr(data, "_fields"):
        return type(data)(*(to_device(value, device) for value in data))
    if isinstance(data, list | tuple):
        return type(data)(to_device(value, device) for value in data)
    return data.to(device) if hasattr(data, "to") else data


def widened(values: torch.Tensor) -> torch.Tensor:
    """Return `values` in float32, unless they are wider."""
    return values.to(torch.promote_types(values.dtype, torch.float32))
