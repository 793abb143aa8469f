"""The arrays of micro-batches of tokens, padded or packed, under Hugging Face's names."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepfeed._jit import kernel, kernel_helper
from stepfeed._types import IGNORED, Ints
from stepfeed.batching.micro_batch import MicroBatch
from stepfeed.collate import buffer_pool

PAD_ID = 0


class TokenArrays:
    """One buffer for some micro-batches, end to end, so that one call fills them all.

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
        self.offsets, size = _offsets(self._shapes, self._lengths, self._packed, self._round_to)
        self._arrays = buffer_pool.empty(3 * size).reshape(3, size)
        self.ids, self.labels = self._arrays[0], self._arrays[1]

    def finish(self) -> list[dict[str, Any]]:
        """Add padding, and masks or positions, and return each micro-batch's data."""
        _pad(self.offsets, self._lengths, self.ids, self.labels)
        third = "position_ids" if self._packed else "attention_mask"
        batches, begin = [], 0
        for _, rows, width in self._shapes.tolist():
            arrays = self._arrays[:, begin : (begin := begin + rows * width)].reshape(3, rows, -1)
            batches.append({"input_ids": arrays[0], "labels": arrays[1], third: arrays[2]})
        if self._packed:
            self._add_segments(batches)
        else:
            _mark_tokens(self.offsets, self._lengths, self._arrays[2])
        return batches

    def _add_segments(self, batches: list[dict[str, Any]]) -> None:
        segments = np.empty((len(batches), 2), np.int64)
        _count_segments(self._shapes, self._lengths, self._round_to, segments)
        queries = np.empty(segments[-1, 0], np.int32)
        _mark_segments(
            self._shapes, self._lengths, self._round_to, segments, queries, self._arrays[2]
        )
        keys, begin = queries.copy(), 0
        for data, (end, longest) in zip(batches, segments.tolist(), strict=True):
            data["cu_seq_lens_q"], data["cu_seq_lens_k"] = queries[begin:end], keys[begin:end]
            data["max_length_q"] = data["max_length_k"] = longest
            begin = end


@kernel
def _offsets(shapes: Ints, lengths: Ints, packed: bool, round_to: int) -> tuple[Ints, int]:
    """Return where each member starts, and the size that all the micro-batches take."""
    offsets = np.empty_like(lengths)
    begin = member = 0
    for micro in range(len(shapes)):
        count, rows, width = shapes[micro, 0], shapes[micro, 1], shapes[micro, 2]
        offset = begin
        for _ in range(count):
            offsets[member] = offset
            offset += _round_up(lengths[member], round_to) if packed else width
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
def _count_segments(shapes: Ints, lengths: Ints, round_to: int, segments: Ints) -> None:
    """For each packed row, write where its boundaries end among all, and its longest segment.

    A segment is a sample with the padding that aligns it. Padding at the row's end makes segments
    no longer than the longest of those, since the model may know no later position.
    """
    member = end = 0
    for micro in range(len(shapes)):
        count, width, used, longest = shapes[micro, 0], shapes[micro, 2], 0, 1
        for _ in range(count):
            padded = _round_up(lengths[member], round_to)
            used, longest, member = used + padded, max(longest, padded), member + 1
        end += count + 1 - (used - width) // longest
        segments[micro, 0], segments[micro, 1] = end, longest


@kernel
def _mark_segments(
    shapes: Ints,
    lengths: Ints,
    round_to: int,
    segments: Ints,
    boundaries: NDArray[np.int32],
    positions: Ints,
) -> None:
    """Write the boundaries of each row's segments, and number the tokens of each segment."""
    member = first = done = 0
    for micro in range(len(shapes)):
        count, width, longest = shapes[micro, 0], shapes[micro, 2], segments[micro, 1]
        boundaries[first] = used = 0
        for segment in range(segments[micro, 0] - first - 1):
            padded = _round_up(lengths[member + segment], round_to) if segment < count else longest
            padded = min(padded, width - used)
            # Whole blocks spare the loop a scalar tail; the next segment overwrites the excess.
            for index in range(min(_round_up(padded, 16), len(positions) - done - used)):
                positions[np.uint64(done + used + index)] = index
            used += padded
            boundaries[first + segment + 1] = used
        member, first, done = member + count, segments[micro, 0], done + width


@kernel_helper
def _round_up(length: int, round_to: int) -> int:
    return length if round_to == 1 else -(-length // round_to) * round_to  # division is slow
