"""Files as read-only memory, for reads at random."""

import ctypes
import mmap
from functools import cache
from pathlib import Path
from typing import Any

from stepfeed.errors import StoreError


def map_file(path: Path) -> Any:
    """Return a file that must be there as an Arrow buffer."""
    try:
        return map_for_random_reads(path)
    except OSError as error:
        raise StoreError(f"cannot read {str(path)!r}: {error}") from error


def map_for_random_reads(path: Path) -> Any:
    """Return the file as an Arrow buffer, or raise the system's own error.

    Unlike `np.memmap`, it holds no descriptor, so thousands can be open. Read-ahead is off:
    it would fetch the samples of other ranks.
    """
    import pyarrow as pa

    with pa.memory_map(str(path)) as file:
        size, first_byte = file.size(), file.read_buffer(1)  # asking for more would fetch it
    if not size:
        return first_byte
    if hasattr(mmap, "MADV_RANDOM"):
        madvise()(first_byte.address, size, mmap.MADV_RANDOM)
    return pa.foreign_buffer(first_byte.address, size, base=first_byte)


@cache
def madvise() -> Any:
    """Return the system's call, which takes an address, a size and the advice."""
    function = ctypes.CDLL(None).madvise
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return function
