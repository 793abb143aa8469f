"""What a token sample is, how many loss terms it has, and how a sample is cut."""

import array
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepfeed._types import IGNORED

# Fields with one value a token, where 0 takes the token's label away.
MASKS = ("attention_mask", "loss_mask", "completion_mask", "assistant_masks")


def is_token_sample(sample: object) -> bool:
    """Return whether a sample is a list or array of integers, or has one as `input_ids`.

    >>> [is_token_sample(sample) for sample in ([5, 6], {"input_ids": [5]}, [0.5], "text")]
    [True, True, False, False]
    """
    ids: Any = ids_of(sample)
    if isinstance(ids, np.ndarray):
        return ids.ndim == 1 and (ids.dtype.kind in "iu" or not ids.size)
    if isinstance(ids, list) or (isinstance(ids, tuple | range) and ids is not sample):
        kinds = set(map(type, ids))
        return all(kind is int or issubclass(kind, np.integer) for kind in kinds)
    if isinstance(ids, array.array):
        return ids.typecode in "bBhHiIlLqQ"
    return getattr(ids, "ndim", None) == 1 and "int" in str(getattr(ids, "dtype", "")).lower()


def ids_of(sample: Any) -> Any:
    """Return the tokens of a token sample."""
    if isinstance(sample, np.ndarray):  # the usual case, and far quicker to ask
        return sample
    return sample.get("input_ids") if isinstance(sample, Mapping) else sample


def length_of(value: Any) -> int | None:
    """Return the length of a list or array, and None for anything else."""
    is_list = isinstance(value, list | tuple | range | array.array)
    return len(value) if is_list or getattr(value, "ndim", 0) > 0 else None


def has_labels(sample: Any) -> bool:
    """Return whether a token sample has a field that may change its targets."""
    return isinstance(sample, Mapping) and not sample.keys().isdisjoint(("labels", *MASKS))


def own_labels(sample: Any) -> NDArray[Any] | None:
    """Return a token sample's labels with its masks applied, or None if they are its tokens."""
    if isinstance(sample, np.ndarray) or not isinstance(sample, Mapping):
        return None
    labels = None if sample.get("labels") is None else np.asarray(sample["labels"])
    for name in MASKS:
        if (mask := sample.get(name)) is None or np.all(mask := np.asarray(mask)):
            continue
        shape = (len(sample["input_ids"]),)
        if mask.shape == (shape[0] - 1,):  # already shifted, as RL code keeps it
            mask = np.append(0, mask)
        unmasked = np.asarray(sample["input_ids"]) if labels is None else labels
        if unmasked.shape == mask.shape == shape:
            labels = np.where(mask, unmasked.astype(np.int64), IGNORED)
    return labels


def count_targets(sample: Any, start: int, stop: int) -> int:
    """Return the loss terms of tokens [start, stop), after masks and the causal shift.

    Labels that are not one a token, such as a class or a translation, all count.

    >>> count_targets([5, 6, 7], 0, 3)
    2
    >>> count_targets({"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]}, 0, 3)
    1
    """
    labels = own_labels(sample)
    if labels is None:
        return max(stop - start - 1, 0)
    if labels.shape == (len(sample["input_ids"]),):
        labels = labels[start + 1 : stop]
    return int(np.count_nonzero(labels != IGNORED))


def cut(sample: Any, size: int, start: int, stop: int) -> Any | None:
    """Return [start, stop) of a sample of this size, or None if nothing in it has that length.

    In a dict, each field of that length is cut. So is, beside tokens, each that is one shorter.

    >>> cut({"input_ids": [5, 6, 7], "log_probs": [-1.0, -2.0], "reward": 1}, 3, 1, 3)
    {'input_ids': [6, 7], 'log_probs': [-2.0], 'reward': 1}
    """
    if isinstance(sample, str | bytes):
        return sample[start:stop] if len(sample) == size else None
    if not isinstance(sample, Mapping):
        return sample[start:stop] if length_of(sample) == size else None
    lengths = {name: length_of(value) for name, value in sample.items()}
    if size not in lengths.values():
        return None
    spans: dict[int | None, slice] = {size: slice(start, stop)}
    if "input_ids" in sample:
        if lengths["input_ids"] != size:
            return None
        spans[size - 1] = slice(start, stop - 1)
    return {
        name: value[spans[lengths[name]]] if lengths[name] in spans else value
        for name, value in sample.items()
    }
