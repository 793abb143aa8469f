"""Each source's next samples, worked out in blocks for the blend to draw from."""

from collections.abc import Sequence

import numpy as np

from stepfeed._samples import ROW, SOURCE, START, STOP
from stepfeed._types import Ints
from stepfeed.order.cursor import Cursor
from stepfeed.order.measures import Measure
from stepfeed.order.samplers import Sampler
from stepfeed.sampling.blend import (
    AT_EDGE,
    GIVEN_SAMPLES,
    HEAD,
    PENDING_MEASURE,
    PENDING_SIZE,
    PENDING_STRIDE,
    TAIL,
)

_FIRST_BLOCK = 64  # blocks start small, so that the first step comes at once


class Queues:
    def __init__(self, measures: Sequence[Measure], cursor: Cursor) -> None:
        count = len(measures)
        self._measures = measures
        self._scale = cursor.scale
        self._depth = min(max(2**20 // count, 256), 2**13)
        self._blocks = [_FIRST_BLOCK] * count
        self.samples = np.empty((count * self._depth, 5), np.int64)
        self.pending = np.empty((count * self._depth, 3), np.int64)
        self.table = np.zeros((count, 6), np.int64)
        self.table[:, GIVEN_SAMPLES:] = cursor.given
        self.samplers = cursor.samplers
        self.ended = np.array([cursor.has_ended(source) for source in range(count)])

    def fill(self, source: int) -> None:
        """Refill an empty queue; or note that its source has ended, or is at a window's edge."""
        sampler, queue = self.samplers[source], self.table[source]
        first = position = int(queue[GIVEN_SAMPLES])
        head = source * self._depth
        while (count := min(self._blocks[source], sampler.stop - position)) > 0:
            self._blocks[source] = min(4 * self._blocks[source], self._depth)
            block = slice(head, head + count)
            if kept := self._write(source, position, self.samples[block], self.pending[block]):
                self.pending[head, PENDING_STRIDE] += position - first
                queue[HEAD], queue[TAIL] = head, head + kept
                return
            position += count
        self.ended[source] = sampler.is_last
        queue[GIVEN_SAMPLES], queue[AT_EDGE] = position, True

    def peek(self, source: int, position: int, count: int) -> Ints:
        """Return the rows of `pending` for up to `count` positions, and queue none of them."""
        count = min(count, self.samplers[source].stop - position)
        samples, pending = np.empty((count, 5), np.int64), np.empty((count, 3), np.int64)
        return pending[: self._write(source, position, samples, pending)]

    def fill_empty(self, wanted: np.ndarray) -> None:
        table = self.table
        for source in np.flatnonzero(wanted & (table[:, HEAD] == table[:, TAIL])).tolist():
            self.fill(source)

    def start_window(self, source: int, sampler: Sampler) -> None:
        """Start a source's next window. The source stays `AT_EDGE` until its first sample."""
        self.samplers = (*self.samplers[:source], sampler, *self.samplers[source + 1 :])
        self.fill(source)

    def _write(self, source: int, position: int, samples: Ints, pending: Ints) -> int:
        """Work out the samples from `position` on. Returns how many are not excluded."""
        sampler = self.samplers[source]
        samples[:, SOURCE] = source
        sampler.write(position, samples)
        np.subtract(samples[:, STOP], samples[:, START], out=pending[:, PENDING_SIZE])
        pending[:, PENDING_MEASURE] = self._measures[source].whole(samples, position, self._scale)
        if (exclusion := sampler.source.exclusion) is None:
            pending[:, PENDING_STRIDE] = 1
            return len(samples)
        kept = np.flatnonzero(~exclusion.hits(samples[:, ROW], samples[:, START], samples[:, STOP]))
        samples[: len(kept)], pending[: len(kept)] = samples[kept], pending[kept]
        pending[: len(kept), PENDING_STRIDE] = np.diff(kept, prepend=-1)
        return len(kept)
