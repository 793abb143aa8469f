"""A binary min-heap of (time, source) rows, for kernels. Each call returns the new count."""

from numba.extending import register_jitable

from stepfeed._jit import Function
from stepfeed._types import Ints


def inlined(function: Function) -> Function:
    """Like `kernel_helper`, but always inlined: a call counts a reference to each of its arrays."""
    register_jitable(forceinline=True)(function)
    return function


@inlined
def push(heap: Ints, count: int, time: int, source: int) -> int:
    hole = count
    while hole > 0:
        parent = (hole - 1) >> 1
        if _before(heap[parent, 0], heap[parent, 1], time, source):
            break
        heap[hole, 0], heap[hole, 1] = heap[parent, 0], heap[parent, 1]
        hole = parent
    heap[hole, 0], heap[hole, 1] = time, source
    return count + 1


@inlined
def pop(heap: Ints, count: int) -> tuple[int, int]:
    """Remove the least row. Returns its source, and the new count."""
    least = heap[0, 1]
    count -= 1
    # Sinking the hole to a leaf without branches, then raising the last row, beats the usual way.
    hole, child = 0, 1
    while child < count:
        child += _before(heap[child + 1, 0], heap[child + 1, 1], heap[child, 0], heap[child, 1])
        if child == count:
            break
        heap[hole, 0], heap[hole, 1] = heap[child, 0], heap[child, 1]
        hole, child = child, 2 * child + 1
    push(heap, hole, heap[count, 0], heap[count, 1])
    return least, count


@inlined
def _before(time: int, source: int, other_time: int, other_source: int) -> bool:
    return (time < other_time) | ((time == other_time) & (source < other_source))
