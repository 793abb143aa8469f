"""Arrays that may be larger than memory: built a chunk at a time, and then mapped."""

import mmap
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

MOST_IN_MEMORY = 4 << 20


class Spool:
    """A flat array that grows in a nameless file, so that a kill leaves nothing behind."""

    def __init__(self, dtype: DTypeLike, folder: Path | None = None) -> None:
        self.dtype = np.dtype(dtype)
        self.length = 0
        where = None if folder is None else str(folder)
        self._file = tempfile.SpooledTemporaryFile(MOST_IN_MEMORY, dir=where)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, values: NDArray[Any]) -> None:
        self._file.write(np.ascontiguousarray(values, self.dtype).data)
        self.length += len(values)

    def values(self) -> NDArray[Any]:
        if self._file.tell() <= MOST_IN_MEMORY:
            self._file.seek(0)
            return np.frombuffer(self._file.read(), self.dtype)
        self._file.flush()
        return np.frombuffer(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ), self.dtype)

    def save(self, file: IO[bytes]) -> None:
        """Write it in NumPy's format."""
        header = {"descr": self.dtype.str, "fortran_order": False, "shape": (self.length,)}
        np.lib.format.write_array_header_1_0(file, header)
        self._file.seek(0)
        try:
            shutil.copyfileobj(self._file, file)
        finally:
            self._file.seek(0, 2)


def load_array(path: Path) -> NDArray[Any] | None:
    """Map a saved array for reads at random. Returns None if it is missing or cut short."""
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (OSError, ValueError, EOFError):
        return None
    if array.nbytes < mmap.PAGESIZE * 16:
        return np.array(array)  # thousands of small ones would each hold a descriptor
    if isinstance(array.base, mmap.mmap) and hasattr(mmap, "MADV_RANDOM"):
        array.base.madvise(mmap.MADV_RANDOM)
    return np.asarray(array)
