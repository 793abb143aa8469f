"""Fetches the pages of many rows at once, while they are coming from a disk.

Left alone, a mapped file is read a page at a time, and the disk idles in between. But asking
ahead takes longer than copying a short sample, so it stops once the pages are in memory.
"""

import mmap
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from stepfeed._types import Ints
from stepfeed.storage.mapping import madvise

Result = TypeVar("Result")
Spans = tuple[Ints, Ints]  # addresses, and sizes in bytes

_CALLS_TO_STAY_ON = 8
_CALLS_BETWEEN_CHECKS = 4  # while it is off
_ROWS_A_MISS = 32  # waiting for one page takes about as long as asking for so many rows


class ReadAhead:
    def __init__(self) -> None:
        self._calls_left = 1

    def run(
        self, rows: int, spans: Callable[[], Spans], read: Callable[..., Result], *given: Any
    ) -> Result:
        """Return `read(*given)`, which reads the memory of some rows that `spans` lists."""
        is_on = self._calls_left > 0
        self._calls_left -= 1
        if sys.platform != "linux" or not (is_on or self._calls_left % _CALLS_BETWEEN_CHECKS == 0):
            return read(*given)
        before = _usage()
        if is_on:
            addresses, sizes = spans()
            _fetch(addresses[1:], sizes[1:])
        result = read(*given)
        after = _usage()
        misses = (after.ru_inblock - before.ru_inblock) * 512 // mmap.PAGESIZE
        if not misses:  # some file systems count no blocks; the first row then speaks for all
            misses = (after.ru_majflt - before.ru_majflt) * (rows if is_on else 1)
        if misses * _ROWS_A_MISS > rows:
            self._calls_left = _CALLS_TO_STAY_ON
        return result


@contextmanager
def in_order(files: Sequence[Any]) -> Iterator[None]:
    """Let the system read ahead in some mapped files, during a pass over the whole of them."""

    def advise(advice: str) -> None:
        for file in files if sys.platform == "linux" else ():
            madvise()(file.address, file.size, getattr(mmap, advice))

    advise("MADV_NORMAL")
    try:
        yield
    finally:
        advise("MADV_RANDOM")


def always_in_order(array: Any) -> None:
    """Let the system read ahead in a mapped array that is only ever scanned."""
    if sys.platform == "linux":
        begin = array.ctypes.data & -mmap.PAGESIZE
        madvise()(begin, array.ctypes.data + array.nbytes - begin, mmap.MADV_NORMAL)


def page_runs(addresses: Ints, sizes: Ints) -> Spans:
    """Return the runs of whole pages that hold some spans, in order and with none twice."""
    begins, ends = (
        addresses & -mmap.PAGESIZE,
        (addresses + sizes + mmap.PAGESIZE - 1) & -mmap.PAGESIZE,
    )
    wanted = np.flatnonzero(sizes > 0)
    wanted = wanted[begins[wanted].argsort(kind="stable")]  # it is quick on a scan's sorted runs
    begins, ends = begins[wanted], np.maximum.accumulate(ends[wanted])
    starts_run = begins > np.append(-1, ends[:-1])
    return begins[starts_run], ends[np.roll(starts_run, -1)] - begins[starts_run]


def _fetch(addresses: Ints, sizes: Ints) -> None:
    advise, (begins, lengths) = madvise(), page_runs(addresses, sizes)
    for begin, length in zip(begins.tolist(), lengths.tolist(), strict=True):
        advise(begin, length, mmap.MADV_WILLNEED)


def _usage() -> Any:
    import resource

    return resource.getrusage(resource.RUSAGE_THREAD)
