"""The few operations that NumPy and torch spell differently. Neither kind is converted."""

import sys
from typing import Any

import numpy as np

Array = Any  # a NumPy array or a torch tensor


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: object) -> bool:
    """Whether this is an array of any kind, with at least one axis."""
    return hasattr(value, "__array__") and getattr(value, "ndim", 0) > 0


def to_numpy(value: Array) -> np.ndarray[Any, Any]:
    return np.asarray(value.detach().cpu() if is_tensor(value) else value)


def beside(like: Array, values: np.ndarray[Any, Any]) -> Array:
    """Return `values` as the same kind of array as `like`, on its device, in their own dtype."""
    if not is_tensor(like):
        return values

    return sys.modules["torch"].as_tensor(values, device=like.device)


def full(like: Array, shape: tuple[int, ...], fill: float) -> Array:
    if is_tensor(like):
        return like.new_full(shape, fill)
    if fill < 0 and like.dtype.kind in "ub":
        return np.full(shape, fill, np.int64)
    return np.full(shape, fill, like.dtype) if fill else np.zeros(shape, like.dtype)


def move_axes(value: Array, source: tuple[int, ...], target: tuple[int, ...]) -> Array:
    return value.movedim(source, target) if is_tensor(value) else np.moveaxis(value, source, target)


def contiguous(value: Array) -> Array:
    return value.contiguous() if is_tensor(value) else np.ascontiguousarray(value)
