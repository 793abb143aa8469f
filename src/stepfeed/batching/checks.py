"""Turns arguments into plain whole numbers, or says which one is wrong."""

from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np

from stepfeed._types import Ints
from stepfeed.errors import DataError, SettingError

LARGEST_LENGTH = 2**40  # keeps every sum that the planner takes within 64 bits


def whole_number(name: str, value: object, least: int = 1) -> int:
    """Return `value` as an int. A whole float such as 1e9 will do."""
    if type(value) is int and value >= least:
        return value
    number: Any = value
    if isinstance(value, bool) or not isinstance(value, Real) or number % 1 or number < least:
        raise SettingError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(number)


def as_vector(name: str, values: Any) -> np.ndarray[Any, Any]:
    """Return a list, an iterable, an array or a tensor on any device as a 1-D array."""
    if type(values) is np.ndarray and values.ndim == 1:
        return values
    if hasattr(values, "detach"):
        values = values.detach().cpu()
    elif isinstance(values, Iterable) and not hasattr(values, "__len__"):
        values = list(values)
    try:
        vector = np.asarray(values)
    except ValueError:
        raise DataError(f"{name} must hold one value a sample, not nested lists") from None
    if vector.ndim != 1:
        raise DataError(f"{name} must hold one value a sample, but has shape {vector.shape}")
    return vector


def whole_numbers(name: str, values: Any) -> Ints:
    """Return a new int64 array of `values`, which must be whole and not negative."""
    vector = as_vector(name, values)
    if vector.dtype.kind not in "iuf":
        raise DataError(f"{name} must be whole numbers, not values of type {vector.dtype}")
    # `argmin` and `argmax` take a fraction of the time of `min` and `max` on a short array.
    if len(vector) and (
        vector.dtype.kind == "f"
        or vector.item(vector.argmin()) < 0
        or vector.item(vector.argmax()) > LARGEST_LENGTH
    ):
        floats = vector.astype(np.float64)
        good = (floats >= 0) & (floats <= LARGEST_LENGTH) & (floats == np.floor(floats))
        if not good.all():
            culprit = good.argmin()
            raise DataError(
                f"{name}[{culprit}] is {vector[culprit]}: "
                f"{name} must be whole numbers, not negative and at most 2**40"
            )
    return vector.astype(np.int64)


def check_count(name: str, count: int, samples: int) -> None:
    if count != samples:
        raise DataError(f"{name} has {count:,} values for {samples:,} samples: give one a sample")


def number_groups(groups: Any, samples: int) -> Ints:
    """Number the samples' group labels from 0, in the order in which they first appear.

    >>> number_groups(["b", "a", "b"], 3)
    array([0, 1, 0])
    """
    labels = groups if isinstance(groups, list | tuple) else as_vector("groups", groups).tolist()
    check_count("groups", len(labels), samples)
    numbers: dict[object, int] = {}
    try:
        return np.array([numbers.setdefault(label, len(numbers)) for label in labels], np.int64)
    except TypeError:
        raise DataError("groups must hold one label a sample, such as its prompt's id") from None
