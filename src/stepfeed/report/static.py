"""Static batching, the baseline for a layout."""

import numpy as np

from stepfeed._types import Ints
from stepfeed.batching.assign import Assignment
from stepfeed.batching.layout import Layout
from stepfeed.batching.plan import Plan


def static_plan(sizes: Ints, longest: int, layout: Layout, dp_size: int) -> Plan:
    """Batch samples in order, as many to a micro-batch as the run's longest would allow.

    Each micro-batch is padded to its own longest sample.
    """
    count = len(sizes)
    rows = layout.max_tokens // max(longest, int(sizes.max()), 1)
    rows = min(rows, layout.max_samples or rows, -(-count // dp_size))
    padded = Layout(layout.max_tokens, quadratic_cost=layout.quadratic_cost)
    indices = np.arange(count)
    assignment = Assignment(indices // rows, slots=-(-count // (rows * dp_size)))
    return Plan(padded, dp_size, indices, sizes, sizes, np.zeros(count), assignment)
