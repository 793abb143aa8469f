"""Where a micro-batch's tokens lie in the padded batch that it comes from."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stepfeed._types import Ints
from stepfeed.batching import arrays
from stepfeed.batching.fields import METADATA, parse_axes
from stepfeed.batching.micro_batch import MicroBatch
from stepfeed.errors import DataError, SettingError, suggest


class TokenMap:
    """`samples` and `width` are the batch's. `width` is None if no field is known to be per token.

    `like` is an array of the batch, for its kind and device.
    """

    def __init__(
        self, fields: Mapping[str, Any], micro: MicroBatch, mask: str, axes: Mapping[str, str]
    ) -> None:
        if not isinstance(micro, MicroBatch):
            raise SettingError(f"micro must be one of plan[rank], not {type(micro).__name__}")
        if mask not in fields and mask != "attention_mask":
            advice = suggest(mask, map(str, fields))
            raise SettingError(f"mask names {mask!r}, which the batch lacks: {advice}")
        self.micro = micro
        self.like, self.samples, self.width = _measure(fields, mask, axes)
        if micro.members.max() >= self.samples:
            raise DataError(
                f"the plan has a sample {micro.members.max()}, but the batch has {self.samples} "
                "samples: pass the whole batch that the plan was made for"
            )
        if self.width is None:
            return
        if isinstance(fields.get(mask), list | tuple):
            raise DataError(f"{mask!r} is a list beside padded arrays: make it an array too")
        if arrays.is_array(fields.get(mask)):
            real = arrays.to_numpy(fields[mask][micro.members] != 0)
        else:
            real = np.arange(self.width) < micro.lengths[:, None]
            self._check_right_padding(fields.get("input_ids"), real, mask)
        counted = real.sum(axis=1)
        if (counted != micro.lengths).any():
            wrong = (counted != micro.lengths).argmax()
            raise DataError(
                f"sample {micro.members[wrong]} has {counted[wrong]:,} tokens in the batch, but "
                f"was planned with {micro.lengths[wrong]:,}: plan on batch[{mask!r}].sum(-1)"
            )
        self._members, self._columns = real.nonzero()
        self._positions = np.arange(counted.sum()) - (counted.cumsum() - counted).repeat(counted)

    def moves(self, shorter: int) -> tuple[Ints, Ints, tuple[Ints, Ints]]:
        """Return each value's member and column in the batch, and its index in the micro-batch.

        A field that is one shorter has a value for each token but a sample's first, in the
        column before it.
        """
        members, columns, positions = self._members, self._columns, self._positions
        if shorter:
            later = positions > 0
            members, columns, positions = members[later], columns[later] - 1, positions[later] - 1
        if self.micro.packed:
            return (
                members,
                columns,
                (np.zeros_like(members), self.micro.offsets[members] + positions),
            )
        return members, columns, (members, positions)

    def _check_right_padding(self, ids: Any, real: np.ndarray[Any, Any], mask: str) -> None:
        if arrays.is_array(ids) and ids.shape[:2] == (self.samples, self.width):
            dropped = arrays.to_numpy(ids[self.micro.members])[~real]
            if (dropped != dropped[:1]).any():
                raise DataError(
                    f"the batch has no {mask!r}, and input_ids are not padded on the right with "
                    "one value: add a mask of the real tokens"
                )


def _measure(
    fields: Mapping[str, Any], mask: str, axes: Mapping[str, str]
) -> tuple[Any, int, int | None]:
    """Return an array of the batch, and the batch's number of samples and width."""
    if arrays.is_array(fields.get(mask)) and fields[mask].ndim != 2:
        shape = tuple(fields[mask].shape)
        raise DataError(f"{mask!r} must have shape (samples, width), not {shape}: pass mask=")
    for name in (mask, "input_ids"):
        if arrays.is_array(fields.get(name)) and fields[name].ndim == 2:
            return fields[name], *fields[name].shape

    counts, per_token = set(), []
    for name, value in fields.items():
        if axes.get(name) == METADATA:
            continue
        if name in axes and arrays.is_array(value):
            sample, token = parse_axes(name, axes[name], tuple(value.shape))
            counts.add(value.shape[sample])
            if token is not None:
                per_token.append((value, value.shape[sample], value.shape[token]))
        elif isinstance(value, list | tuple) or arrays.is_array(value):
            counts.add(len(value))
    if per_token:
        return max(per_token, key=lambda found: found[2])
    if len(counts) != 1:
        raise DataError(
            f"the batch has no {mask!r}, and its fields have {sorted(counts)} rows, so its size is "
            f"unclear: pass mask=, or mark the other fields as {METADATA!r} in axes="
        )
    return None, counts.pop(), None
