"""Runs a function over items of unlike cost, in padded sub-batches that fit in memory.

A drop-in for the module of this name in the Berkeley Neural Parser.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from stepfeed._progress import progress_bar
from stepfeed._types import Floats, Ints
from stepfeed.batching.checks import as_number, as_vector, unwrapped
from stepfeed.batching.runs import cheapest_cuts, compiled_cheapest_cuts
from stepfeed.errors import DataError, SettingError

__all__ = ["Mapper", "map", "split"]

_Result = TypeVar("_Result")
_WORTH_COMPILING = 50_000  # items; plain Python cuts fewer in less time than the compiler takes
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "resource_exhausted")


def split(*data: Any, costs: Any, max_cost: float) -> Iterator[tuple[list[Any], ...]]:
    """Yield `(ids, *sub_lists)` for each sub-batch of the lists in `data`, cheap items first.

    A sub-batch costs its count times its largest cost, and never passes `max_cost`, except that an
    item too large on its own goes alone. There are as few sub-batches as can be, and then as
    little padding.

    >>> list(split(["ccc", "a", "bb"], costs=[3, 1, 2], max_cost=4))
    [([1, 2], ['a', 'bb']), ([0], ['ccc'])]
    """
    sub_batches = _sub_batches(_checked_costs(data, costs), max_cost)
    return ((ids, *_pick(data, ids)) for ids in sub_batches)


def map(
    func: Callable[..., Iterable[_Result]],
    /,
    *data: Any,
    costs: Any,
    max_cost: float,
    **kwargs: Any,
) -> list[_Result]:
    """Call `func(*sub_lists, **kwargs)` on each sub-batch. Return results in the input's order.

    `func` returns one result an item. `Mapper` adds a progress bar, and survives out-of-memory.

    >>> map(lambda words: [w.upper() for w in words], ["ccc", "a"], costs=[3, 1], max_cost=4)
    ['CCC', 'A']
    """
    return Mapper().map(func, *data, costs=costs, max_cost=max_cost, **kwargs)


@dataclass(frozen=True, kw_only=True)
class Mapper:
    """`map` with options. They are set here, so that they take no keyword away from `func`.

    Args:
        progress: show a progress bar on standard error.
        halve_on_oom: when `func` runs out of memory, call it again on each half of the sub-batch,
            and halve later ones as costly without trying. One item alone still raises.
    """

    progress: bool = False
    halve_on_oom: bool = False

    def map(
        self,
        func: Callable[..., Iterable[_Result]],
        /,
        *data: Any,
        costs: Any,
        max_cost: float,
        **kwargs: Any,
    ) -> list[_Result]:
        """See `stepfeed.subbatching.map`."""
        costs = _checked_costs(data, costs)
        waiting = _sub_batches(costs, max_cost)[::-1]
        results: list[Any] = [None] * len(costs)
        too_costly = math.inf
        bar = progress_bar("items", len(costs), unit="items", force=True)
        with bar if self.progress else nullcontext(lambda done: None) as advance:
            while waiting:
                ids = waiting.pop()
                cost = len(ids) * costs[ids[-1]]
                if cost >= too_costly and len(ids) > 1:
                    waiting += ids[len(ids) // 2 :], ids[: len(ids) // 2]
                    continue
                try:
                    outputs = _one_each(func(*_pick(data, ids), **kwargs), len(ids))
                except Exception as error:
                    if not (self.halve_on_oom and len(ids) > 1 and _is_out_of_memory(error)):
                        raise
                    too_costly = cost
                    waiting.append(ids)  # for later, once the traceback has let go of its tensors
                    continue
                for index, output in zip(ids, outputs, strict=True):
                    results[index] = output
                advance(len(ids))
        return results


def _checked_costs(data: tuple[Any, ...], costs: Any) -> Floats:
    vector = as_vector("costs", costs)
    if vector.dtype.kind not in "iuf":
        raise DataError(f"costs must be numbers, not values of type {vector.dtype}")
    if not (good := np.isfinite(vector) & (vector >= 0)).all():
        culprit = good.argmin()
        raise DataError(f"costs[{culprit}] is {vector[culprit]}: it must be finite and at least 0")
    for position, items in enumerate(data):
        if not hasattr(items, "__len__") or not hasattr(items, "__getitem__"):
            raise DataError(f"data[{position}] is a {type(items).__name__}: make it a list")
        if len(items) != len(vector):
            raise DataError(
                f"data[{position}] has {len(items):,} items, but costs has {len(vector):,}: "
                "give lists of equal length"
            )
    return vector.astype(np.float64) + 0.0  # turns -0.0, a bad divisor, into 0.0


def _sub_batches(costs: Floats, max_cost: float) -> list[list[int]]:
    if (limit := as_number(max_cost)) is None or not limit > 0:
        raise SettingError(f"max_cost must be a number above 0, not {max_cost!r}")
    count, order = len(costs), costs.argsort(kind="stable")
    falling = costs[order[::-1]]
    reach = np.minimum(np.arange(count) + _most_items(falling, float(limit)), count)
    cut = compiled_cheapest_cuts() if count > _WORTH_COMPILING else cheapest_cuts
    edges = count - cut(reach, np.arange(count + 1), np.minimum(falling, limit))[::-1]
    return [order[edges[run] : edges[run + 1]].tolist() for run in range(len(edges) - 1)]


def _most_items(costs: Floats, max_cost: float) -> Ints:
    """Return how many items of each cost fit, and 1 where none does."""
    with np.errstate(divide="ignore", over="ignore"):
        most = np.minimum(np.floor(max_cost / costs), len(costs))
        # The quotient was rounded, and it is the product that must not pass the limit.
        most += (most + 1) * costs <= max_cost
        most -= most * costs > max_cost
    return np.maximum(most, 1).astype(np.int64)


def _pick(data: tuple[Any, ...], ids: list[int]) -> list[list[Any]]:
    # A pandas column is indexed by label, not by position.
    return [[getattr(items, "iloc", items)[index] for index in ids] for items in data]


def _one_each(returned: Iterable[_Result], count: int) -> list[_Result]:
    returned = unwrapped(returned)
    by_name = isinstance(returned, Mapping) or hasattr(returned, "columns")  # iterates its keys
    if by_name or isinstance(returned, str) or not isinstance(returned, Iterable):
        raise DataError(f"func must return one result an item, not a {type(returned).__name__}")
    outputs = list(returned)
    if len(outputs) != count:
        raise DataError(
            f"func returned {len(outputs):,} results for {count:,} items: return one each"
        )
    return outputs


def _is_out_of_memory(error: Exception) -> bool:
    """Recognise the errors of Python, torch, JAX and TensorFlow, without importing them."""
    if isinstance(error, MemoryError):
        return True
    if type(error).__name__ in ("OutOfMemoryError", "ResourceExhaustedError"):
        return True
    message = str(error).lower()
    return isinstance(error, RuntimeError) and any(words in message for words in _OUT_OF_MEMORY)
