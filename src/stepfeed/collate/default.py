"""The collate of a feed that names none."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stepfeed._samples import Samples
from stepfeed._types import IGNORED
from stepfeed.batching.micro_batch import MicroBatch
from stepfeed.collate.arrays import TokenArrays
from stepfeed.collate.stack import is_numeric, stack_field, stack_samples
from stepfeed.collate.tokens import MASKS, ids_of, is_token_sample, length_of, own_labels
from stepfeed.errors import DataError


def collate_default(samples: Sequence[Any], names: Samples, micro: MicroBatch) -> Any:
    """Lay token samples out as `micro` says, and stack any others."""
    if not is_token_sample(samples[0]):
        for index in np.unique(names.sources, return_index=True)[1].tolist():
            if is_token_sample(samples[index]):
                raise _mixed(names[index], names[0])
        return stack_samples(samples)
    arrays = TokenArrays([micro])
    fields = _numeric_fields(samples)
    has_classes = "labels" in fields and all(length_of(v) is None for v in fields["labels"])
    if not has_classes:
        fields.pop("labels", None)
    spans = zip(arrays.offsets.tolist(), names.sizes.tolist(), strict=True)
    for index, (offset, size) in enumerate(spans):
        ids = _checked_ids(samples[index], size, names, index)
        labels = None if has_classes else _checked_labels(samples[index], size, names, index)
        arrays.ids[offset : offset + size] = ids
        arrays.labels[offset : offset + size] = ids if labels is None else labels
    [data] = arrays.finish()
    for field, values in fields.items():
        _add_field(data, field, values, names, micro)
    return data


def _mixed(tokens: object, other: object) -> DataError:
    return DataError(
        f"{tokens} is tokens and {other} is not, so they cannot share a micro-batch: give the "
        'feed a `collate`, or take each step from one source with Blend(per="step")'
    )


def _checked_ids(sample: Any, size: int, names: Samples, index: int) -> Any:
    ids = ids_of(sample)
    try:
        ids = np.asarray(ids)
    except ValueError:  # ragged
        ids = np.asarray(None)
    is_integers = ids.ndim == 1 and (ids.dtype.kind in "iu" or not ids.size)
    if not (is_integers or is_token_sample(sample)):
        raise _mixed(names[0], names[index])
    if not is_integers or (ids.dtype == np.uint64 and ids.max(initial=0) >= 2**63):
        raise DataError(f"{names[index]} has a token that does not fit in 64 bits: correct it")
    if len(ids) != size:
        raise DataError(
            f"{names[index]} has {len(ids):,} tokens, but its size is given as {size:,}: "
            "correct `sizes`, or give the feed a `collate` if these are not tokens"
        )
    return ids


def _checked_labels(sample: Any, size: int, names: Samples, index: int) -> Any:
    labels = own_labels(sample)
    if labels is not None and (labels.shape != (size,) or (size and labels.dtype.kind not in "iu")):
        raise DataError(
            f"{names[index]} has {size:,} tokens, but labels of shape {labels.shape} and type "
            f"{labels.dtype}: give one whole number a token, unshifted, or a `collate`"
        )
    return labels


def _numeric_fields(samples: Sequence[Any]) -> dict[str, list[Any]]:
    """Return each sample's value, or None, for every numeric field but `input_ids`."""
    fields: dict[str, list[Any]] = {}
    for index, sample in enumerate(samples):
        if not isinstance(sample, np.ndarray) and isinstance(sample, Mapping):
            for field, value in sample.items():
                if field != "input_ids" and is_numeric(value):
                    if field not in fields:
                        fields[field] = [None] * len(samples)
                    fields[field][index] = value
    return fields


def _add_field(
    data: dict[str, Any], field: str, values: list[Any], names: Samples, micro: MicroBatch
) -> None:
    """Lay a field out like the tokens if it has a value for each, and otherwise stack it."""
    shortfalls = {
        None if (length := length_of(value)) is None else size - length
        for value, size in zip(values, names.sizes.tolist(), strict=True)
        if value is not None
    }
    # One value fewer is one for each next token, as with log-probabilities.
    if shortfalls == {0} or (shortfalls == {1} and field not in data):
        given = {index: np.asarray(v) for index, v in enumerate(values) if v is not None}
        if field == "attention_mask" and micro.packed:
            _refuse_leading_padding(given, names)
        else:
            _add_per_token(data, field, given, names, micro)
    elif field in data and field != "labels":
        raise DataError(
            f"the {field!r} of {names[0]}, or of a sample beside it, is not one number a token: "
            "leave it out, or give the feed a `collate`"
        )
    else:
        stacked = stack_field(values)
        if isinstance(stacked, np.ndarray) and micro.rows > len(values):
            # Spare rows keep the shape fixed; a class of -100 is ignored, like any other label.
            spare = np.zeros((micro.rows - len(values), *stacked.shape[1:]), stacked.dtype)
            if field == "labels" and stacked.dtype.kind == "i":
                spare[:] = IGNORED
            stacked = np.concatenate([stacked, spare])
        data[field] = stacked


def _refuse_leading_padding(masks: dict[int, Any], names: Samples) -> None:
    """Padding that comes last is harmless, since causal attention never sees it."""
    for index, mask in masks.items():
        if np.any(mask[1:] > mask[:-1]):
            raise DataError(
                f"{names[index]} has padding before its tokens, which a packed row cannot "
                "mask: tokenize without padding, or use a padded layout"
            )


def _add_per_token(
    data: dict[str, Any], field: str, given: dict[int, Any], names: Samples, micro: MicroBatch
) -> None:
    """Lay a field out like the tokens, with 0 on padding."""
    if field not in data:
        lacking = [index for index in range(len(names)) if index not in given]
        if lacking and field not in (*MASKS, "position_ids"):
            raise DataError(
                f"{names[next(iter(given))]} has the per-token field {field!r} and "
                f"{names[lacking[0]]} has not: give it to both or neither, or give a `collate`"
            )
        filled = [value for value in given.values() if len(value)] or list(given.values())
        dtype = np.result_type(*{value.dtype for value in filled})
        data[field] = np.zeros((micro.rows, micro.width, *filled[0].shape[1:]), dtype)
        for index in lacking:
            size = int(names.sizes[index])
            given[index] = np.ones(size) if field in MASKS else np.arange(size)
    flat = data[field].reshape(micro.rows * micro.width, *data[field].shape[2:])
    offsets = micro.offsets.tolist()
    for index, value in given.items():
        if len(value):
            flat[offsets[index] : offsets[index] + len(value)] = value
