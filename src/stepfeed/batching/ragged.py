"""Fields with any number of rows for each sample, end to end, as images' patches are."""

from typing import Any

import numpy as np

from stepfeed._types import Ints
from stepfeed.batching import arrays
from stepfeed.batching.checks import whole_numbers
from stepfeed.errors import DataError


def take_ragged(name: str, value: Any, counts: Any, samples: int, members: Ints) -> Any:
    """Return the rows that belong to `members`, of which sample k has `counts[k]`.

    >>> take_ragged("images", ["a", "b", "c", "d"], [2, 0, 1, 1], 4, np.array([3, 0]))
    ['d', 'a', 'b']
    """
    if not (arrays.is_array(value) or isinstance(value, list | tuple)):
        raise DataError(f"counts names {name!r}, which has no rows: make it an array or a list")
    counts = whole_numbers(f"counts[{name!r}]", counts)
    if (len(counts), counts.sum()) != (samples, len(value)):
        raise DataError(
            f"counts[{name!r}] gives {counts.sum():,} rows to {len(counts):,} samples, but the "
            f"field has {len(value):,} rows and the batch {samples:,} samples: give each "
            "sample's number of rows"
        )
    ends = counts.cumsum()
    rows = np.concatenate([np.arange(ends[k] - counts[k], ends[k]) for k in members.tolist()])
    return value[rows] if arrays.is_array(value) else [value[row] for row in rows.tolist()]
