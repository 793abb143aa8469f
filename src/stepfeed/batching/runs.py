"""The best way to cut a sorted list into padded batches, for one device.

This module imports no compiler: small inputs run as plain Python, without a wait.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from stepfeed._types import Floats, Ints


def cheapest_cuts(reach: Ints, rows_before: Ints, costs: Floats) -> Ints:
    """Cut items into the fewest runs, and then at the least cost. Return the runs' edges.

    Items come costliest first. A run from item i may stop anywhere up to `reach[i]`, and each of
    its rows costs `costs[i]`.

    >>> cheapest_cuts(np.array([2, 4, 4, 4]), np.arange(5), np.array([5.0, 2.0, 2.0, 2.0]))
    array([0, 1, 4])
    """
    items = len(reach)
    cuts = np.zeros(items + 1, np.int64)  # each as late as it can be, until the last loop
    runs = 0
    while cuts[runs] < items:
        cuts[runs + 1] = reach[cuts[runs]]
        runs += 1
    earliest = np.zeros(runs + 1, np.int64)
    start = earliest[runs] = items
    for run in range(runs - 1, 0, -1):
        while reach[start - 1] >= earliest[run + 1]:
            start -= 1
        earliest[run] = start

    # With the fewest runs, no two cuts can fall in one place, so one table serves them all.
    least = np.zeros(items + 1, np.float64)
    best_start = np.zeros(items + 1, np.int64)
    for run in range(runs):
        first, last = earliest[run + 1], cuts[run + 1]
        stride = 1
        while 2 * stride <= last - first + 1:
            stride *= 2
        # A later stop never has an earlier best start, so solved neighbours bound the search.
        while stride:
            for stop in range(first + stride - 1, last + 1, 2 * stride):
                low = best_start[stop - stride] if stop - stride >= first else earliest[run]
                high = best_start[stop + stride] if stop + stride <= last else cuts[run]
                least[stop] = np.inf
                for start in range(low, high + 1):
                    cost = least[start] + (rows_before[stop] - rows_before[start]) * costs[start]
                    if reach[start] >= stop and cost < least[stop]:
                        least[stop], best_start[stop] = cost, start
            stride //= 2
    for run in range(runs - 1, 0, -1):
        cuts[run] = best_start[cuts[run + 1]]
    return cuts[: runs + 1]


@cache
def compiled_cheapest_cuts() -> Callable[[Ints, Ints, Floats], Ints]:
    from stepfeed._jit import kernel

    return kernel(cheapest_cuts)
