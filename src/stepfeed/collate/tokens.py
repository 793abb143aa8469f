"""What a token sample is, what its labels are, and how a sample is cut."""

import array
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepfeed._types import IGNORED, Ints

# Fields with one value a token, where 0 takes the token's label away.
_SURE_MASKS = ("attention_mask", "loss_mask", "completion_mask", "assistant_masks")
LIKELY_MASKS = (
    *("response_mask", "action_mask", "assistant_mask", "assistant_tokens_mask"),
    *("label_mask", "labels_mask", "loss_masks"),
)
MASKS = (*_SURE_MASKS, *LIKELY_MASKS)
LIKELY_CLASSES = ("label", "label_id", "label_ids", "class_label")
# These names have other uses too. A field that has not the shape for its role is an ordinary one.
LIKELY_FIELDS = (*LIKELY_MASKS, *LIKELY_CLASSES)
SURE_FIELDS = ("labels", *_SURE_MASKS)
LABEL_FIELDS = (*SURE_FIELDS, *LIKELY_FIELDS)


class TokenRow(NamedTuple):
    """A token sample in the one form that is indexed, counted and collated."""

    ids: NDArray[Any]
    labels: NDArray[Any] | None = None  # with the masks applied; None if they are the ids
    per_token: Mapping[str, NDArray[Any]] = {}  # a value for each token, or for each but the first
    per_sample: Mapping[str, Any] = {}  # `labels` is here if it is a class or a translation
    class_field: str | None = None  # the field that this `labels` is a copy of, if any

    @property
    def given_per_sample(self) -> Mapping[str, Any]:
        """The sample's own fields, under the names that it gave them."""
        if self.class_field is None:
            return self.per_sample
        return {name: value for name, value in self.per_sample.items() if name != "labels"}

    @property
    def targets(self) -> int:
        """Its loss terms: the labels that are left after masks and the causal shift."""
        if "labels" in self.per_sample:
            return int(np.count_nonzero(np.asarray(self.per_sample["labels"]) != IGNORED))
        if self.labels is None:
            return max(len(self.ids) - 1, 0)
        return int(np.count_nonzero(self.labels[1:] != IGNORED))

    def select(self, tokens: slice | NDArray[Any]) -> "TokenRow":
        """Return the row with only some of its tokens."""
        size, positions = len(self.ids), np.arange(len(self.ids))[tokens]
        per_token = {
            name: values[tokens] if len(values) == size else values[positions[1:] - 1]
            for name, values in self.per_token.items()
        }
        labels = None if self.labels is None else self.labels[tokens]
        return TokenRow(self.ids[tokens], labels, per_token, self.per_sample, self.class_field)

    def as_sample(self) -> dict[str, Any]:
        labels = {} if self.labels is None else {"labels": self.labels}
        return {"input_ids": self.ids, **labels, **self.per_token, **self.given_per_sample}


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
    return isinstance(sample, Mapping) and not sample.keys().isdisjoint(LABEL_FIELDS)


def shifted_sizes(rows: Ints, starts: Ints, stops: Ints) -> Ints:
    """Return the targets of tokens that have no labels of their own."""
    return np.maximum(stops - starts - 1, 0)


def cut(sample: Any, size: int, start: int, stop: int, whole: Container[str] = ()) -> Any | None:
    """Return [start, stop) of a sample of this size, or None if nothing in it has that length.

    In a dict, each field of that length is cut, except those named in `whole`. So is, beside
    tokens, each that is one shorter.

    >>> cut({"input_ids": [5, 6, 7], "log_probs": [-1.0, -2.0], "reward": 1}, 3, 1, 3)
    {'input_ids': [6, 7], 'log_probs': [-2.0], 'reward': 1}
    """
    if isinstance(sample, str | bytes):
        return sample[start:stop] if len(sample) == size else None
    if not isinstance(sample, Mapping):
        return sample[start:stop] if length_of(sample) == size else None
    lengths = {name: None if name in whole else length_of(value) for name, value in sample.items()}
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
