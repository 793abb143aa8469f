"""Each source's next samples, worked out in blocks for the blend to draw from."""

from collections.abc import Sequence

import numpy as np

from stepfeed._samples import SOURCE, START, STOP
from stepfeed.order.cursor import Cursor
from stepfeed.order.measures import Measure
from stepfeed.order.samplers import Sampler
from stepfeed.sampling.blend import (
    AT_EDGE,
    GIVEN_SAMPLES,
    HEAD,
    PENDING_MEASURE,
    PENDING_SIZE,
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
        self.pending = np.empty((count * self._depth, 2), np.int64)
        self.table = np.zeros((count, 6), np.int64)
        self.table[:, GIVEN_SAMPLES:] = cursor.given
        self.samplers = cursor.samplers
        self.ended = np.array([cursor.has_ended(source) for source in range(count)])

    def fill(self, source: int) -> None:
        """Refill an empty queue; or note that its source has ended, or is at a window's edge."""
        sampler, queue = self.samplers[source], self.table[source]
        position = int(queue[GIVEN_SAMPLES])
        count = min(self._blocks[source], sampler.stop - position)
        if count <= 0:
            self.ended[source] = sampler.is_last
            queue[AT_EDGE] = True
            return
        self._blocks[source] = min(4 * self._blocks[source], self._depth)
        head = source * self._depth
        samples, pending = self.samples[head : head + count], self.pending[head : head + count]
        samples[:, SOURCE] = source
        sampler.write(position, samples)
        np.subtract(samples[:, STOP], samples[:, START], out=pending[:, PENDING_SIZE])
        pending[:, PENDING_MEASURE] = self._measures[source].whole(samples, position, self._scale)
        queue[HEAD], queue[TAIL] = head, head + count

    def fill_empty(self, wanted: np.ndarray) -> None:
        table = self.table
        for source in np.flatnonzero(wanted & (table[:, HEAD] == table[:, TAIL])).tolist():
            self.fill(source)

    def start_window(self, source: int, sampler: Sampler) -> None:
        """Start a source's next window. The source stays `AT_EDGE` until its first sample."""
        self.samplers = (*self.samplers[:source], sampler, *self.samplers[source + 1 :])
        self.fill(source)
