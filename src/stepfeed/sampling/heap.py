"""Binary min-heaps of (time, node) rows, for kernels.

Several share one array: each has `count` rows from `base` on. Each call returns the new count.
"""

from stepfeed._jit import inlined
from stepfeed._types import Ints


@inlined
def push(heap: Ints, base: int, count: int, time: int, node: int) -> int:
    hole = base + count
    while hole > base:
        parent = (hole + base - 1) >> 1
        if _before(heap[parent, 0], heap[parent, 1], time, node):
            break
        heap[hole, 0], heap[hole, 1] = heap[parent, 0], heap[parent, 1]
        hole = parent
    heap[hole, 0], heap[hole, 1] = time, node
    return count + 1


@inlined
def pop(heap: Ints, base: int, count: int) -> tuple[int, int]:
    """Remove the least row. Returns its node, and the new count."""
    least, last = heap[base, 1], base + count - 1
    # Sinking the hole to a leaf without branches, then raising the last row, beats the usual way.
    hole, child = base, base + 1
    while child < last:
        child += _before(heap[child + 1, 0], heap[child + 1, 1], heap[child, 0], heap[child, 1])
        if child == last:
            break
        heap[hole, 0], heap[hole, 1] = heap[child, 0], heap[child, 1]
        hole, child = child, 2 * child + 1 - base
    push(heap, base, hole - base, heap[last, 0], heap[last, 1])
    return least, count - 1


@inlined
def _before(time: int, node: int, other_time: int, other_node: int) -> bool:
    return (time < other_time) | ((time == other_time) & (node < other_node))
