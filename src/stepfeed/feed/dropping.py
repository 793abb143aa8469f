"""Catches a user's collate that left samples out, which the step's mean would still count."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from stepfeed.collate.tokens import is_token_sample, length_of


def kept_count(samples: Sequence[Any], data: Any) -> int:
    """Return how many samples `data` plainly holds, a row each; all of them if that is unclear.

    Fewer rows alone prove nothing, since a collate may pack, join or sum up its samples.

    >>> samples = [[1, 2, 3], [4], [5, 6]]
    >>> kept_count(samples, {"ids": np.array([[1, 2, 3], [5, 6, 0]])})
    2
    >>> kept_count(samples, {"ids": np.array([[1, 2, 3], [4, 5, 6]])})
    3
    """
    count = len(samples)
    if isinstance(data, list | tuple):
        if len(data) < count and set(map(id, data)) <= set(map(id, samples)):
            return len(data)
        if isinstance(data, list) and isinstance(samples[0], tuple) and len(data) != count:
            data = tuple(data)  # as torch's own collate gives tuples
    columns = [column for column in _fields(data).values() if length_of(column) is not None]
    lengths = set(map(len, columns))
    if len(lengths) != 1 or (rows := lengths.pop()) >= count:
        return count
    fields = [_fields(sample) for sample in samples]
    shared = [[each[name] for each in fields] for name in fields[0] if _all_have(fields, name)]
    is_short = any(_has_a_row_each(column, values) for column in columns for values in shared)
    return rows if is_short else count


def likely_kept_count(samples: Sequence[Any], data: Any) -> int:
    """Like `kept_count`, from shapes alone: for a padded batch whose samples were decoded.

    Tokens, and batches of half as many rows or fewer, are passed over: those are often packed.

    >>> likely_kept_count([{"path": "a.wav"}] * 4, (np.zeros((3, 80)), np.zeros(3)))
    3
    """
    count, shapes = len(samples), _shapes(data)
    lengths = {shape[0] for shape in shapes}
    if len(lengths) != 1 or not count / 2 < (rows := lengths.pop()) < count:
        return count
    is_padded = any(len(shape) > 1 for shape in shapes)
    is_time_first = any(shape[1:2] == (count,) for shape in shapes)
    is_summed_up = all(any(shape[0] == rows for shape in _shapes(each)) for each in samples)
    is_unclear = is_time_first or is_summed_up or is_token_sample(samples[0])
    return rows if is_padded and not is_unclear else count


def _shapes(value: Any) -> list[tuple[int, ...]]:
    fields = (each for each in _fields(value).values() if length_of(each) is not None)
    return [tuple(getattr(each, "shape", None) or [len(each)]) for each in fields]


def _fields(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    return dict(enumerate(value)) if isinstance(value, tuple) else {None: value}


def _all_have(fields: Sequence[Mapping[Any, Any]], name: Any) -> bool:
    return all(isinstance(each.get(name), Number) or length_of(each.get(name)) for each in fields)


def _has_a_row_each(column: Any, values: Sequence[Any]) -> bool:
    """Return whether each row of a batch's field is one of the samples' `values`."""
    try:
        rows, arrays = [np.asarray(row) for row in column], list(map(np.asarray, values))
    except (TypeError, ValueError, RuntimeError):  # ragged, or a tensor that NumPy cannot see
        return False
    if arrays[0].ndim and len({each.shape for each in (*rows, *arrays)}) == 1:
        return True
    for row in rows:  # a sample accounts for one row, or any column of zeros might match
        match = next((n for n, array in enumerate(arrays) if _is_padded(row, array)), None)
        if match is None:
            return False
        del arrays[match]
    return True


def _is_padded(row: Any, value: Any) -> bool:
    """Return whether `row` is `value`, with any padding on one side."""
    if row.ndim != value.ndim or row.shape[1:] != value.shape[1:] or row.dtype.kind not in "biuf":
        return False
    if not row.ndim:
        return bool(row == value.astype(row.dtype))
    size, spare = len(value), len(row) - len(value)
    sides = ((row[:size], row[size:]), (row[spare:], row[:spare])) if spare >= 0 else ()
    return any((own == value).all() and (pad == 0).all() for own, pad in sides)
