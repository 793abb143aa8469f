"""The arrays of micro-batches of tokens, padded or packed, under Hugging Face's names."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepfeed._jit import kernel
from stepfeed._types import IGNORED, Ints
from stepfeed.batching.micro_batch import MicroBatch
from stepfeed.collate import buffer_pool

PAD_ID = 0


class TokenArrays:
    """Room for some micro-batches, end to end, so that one call fills them all.

    Write each member's tokens into the flat `ids` and `labels` from its entry in `offsets` on,
    then call `finish`.
    """

    def __init__(self, micro_batches: Sequence[MicroBatch]) -> None:
        self._packed = micro_batches[0].packed
        self._round_to = micro_batches[0].layout.round_to
        # For each micro-batch: its members, rows and width.
        self._shapes = np.array(
            [(len(micro.lengths), micro.rows, micro.width) for micro in micro_batches], np.int64
        )
        self._lengths = np.concatenate([micro.lengths for micro in micro_batches], dtype=np.int64)
        self.offsets, size = _place(self._shapes, self._lengths, self._packed, self._round_to)
        self.ids, self.labels, self._marks = buffer_pool.empty(3 * size).reshape(3, size)

    def finish(self) -> list[dict[str, Any]]:
        """Add padding, and masks or positions, and return each micro-batch's data."""
        ids, labels, marks = self.ids, self.labels, self._marks
        _pad(self.offsets, self._lengths, ids, labels)
        if not self._packed:
            _mark_tokens(self.offsets, self._lengths, marks)
        batches, begin, first = [], 0, 0
        for count, rows, width in self._shapes.tolist():
            span = slice(begin, begin + rows * width)
            data: dict[str, Any] = {
                "input_ids": ids[span].reshape(rows, width),
                "labels": labels[span].reshape(rows, width),
            }
            if self._packed:
                lengths = self._lengths[first : first + count]
                boundaries, longest = _mark_segments(lengths, self._round_to, marks[span])
                data["position_ids"] = marks[span].reshape(rows, width)
                data["cu_seq_lens_q"], data["cu_seq_lens_k"] = boundaries, boundaries.copy()
                data["max_length_q"] = data["max_length_k"] = longest
            else:
                data["attention_mask"] = marks[span].reshape(rows, width)
            batches.append(data)
            begin, first = span.stop, first + count
        return batches


@kernel
def _place(shapes: Ints, lengths: Ints, packed: bool, round_to: int) -> tuple[Ints, int]:
    """Return where each member starts, and the room that all the micro-batches take."""
    offsets = np.empty_like(lengths)
    begin = member = 0
    for micro in range(len(shapes)):
        count, rows, width = shapes[micro, 0], shapes[micro, 1], shapes[micro, 2]
        offset = begin
        for _ in range(count):
            offsets[member] = offset
            offset += -(-lengths[member] // round_to) * round_to if packed else width
            member += 1
        begin += rows * width
    return offsets, begin


@kernel
def _pad(offsets: Ints, lengths: Ints, ids: Ints, labels: Ints) -> None:
    """Fill the gaps around the samples, and take the label off each one's first token."""
    end = 0
    for member in range(len(offsets) + 1):
        begin = offsets[member] if member < len(offsets) else len(ids)
        for index in range(end, begin):
            ids[index] = PAD_ID
            labels[index] = IGNORED
        if member < len(offsets):
            end = begin + lengths[member]
            if end > begin:
                labels[begin] = IGNORED


@kernel
def _mark_tokens(offsets: Ints, lengths: Ints, mask: Ints) -> None:
    """Write 1 on the samples and 0 on padding."""
    mask[:] = 0
    for member in range(len(offsets)):
        mask[offsets[member] : offsets[member] + lengths[member]] = 1


@kernel
def _mark_segments(lengths: Ints, round_to: int, positions: Ints) -> tuple[NDArray[np.int32], int]:
    """Number the tokens of each segment; return the segments' boundaries and the longest.

    A segment is a sample with the padding that aligns it. Padding at the row's end makes segments
    no longer than the longest of those, since the model may know no later position.
    """
    width, count, used, longest = len(positions), len(lengths), 0, 1
    for length in lengths:
        room = -(-length // round_to) * round_to
        used, longest = used + room, max(longest, room)
    boundaries = np.empty(count + 1 - (used - width) // longest, np.int32)
    boundaries[0] = begin = 0
    for segment in range(len(boundaries) - 1):
        room = -(-lengths[segment] // round_to) * round_to if segment < count else longest
        numbers = positions[begin : begin + room]
        for index in range(len(numbers)):
            numbers[index] = index
        begin += len(numbers)
        boundaries[segment + 1] = begin
    return boundaries, longest
