"""Arrays that are worth computing only once, kept in the cache folder."""

import mmap
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepfeed.storage.drafts import draft_in

_FORMAT = 1


def default_cache() -> Path:
    """Return the cache folder of a recipe that names none."""
    if chosen := os.environ.get("STEPFEED_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stepfeed"


def cached_array(cache: Path, key: str, build: Callable[[], NDArray[Any]]) -> NDArray[Any]:
    """Return the array saved under `key`, memory-mapped; one process builds it if it is missing.

    A cache that cannot be written costs time, and is no error.
    """
    path = cache / "tables" / f"{key}.v{_FORMAT}.npy"
    if (saved := _load(path)) is not None:
        return saved
    from filelock import FileLock

    with ExitStack() as stack:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        if (saved := _load(path)) is not None:
            return saved
        array = build()
        with suppress(OSError):
            _save(path, array)
    return array


def _load(path: Path) -> NDArray[Any] | None:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (OSError, ValueError, EOFError):  # missing or cut short
        return None
    if isinstance(array.base, mmap.mmap) and hasattr(mmap, "MADV_RANDOM"):
        array.base.madvise(mmap.MADV_RANDOM)  # read-ahead makes a cold start slow
    return np.asarray(array)


def _save(path: Path, array: NDArray[Any]) -> None:
    with draft_in(path.parent, lambda file: np.save(file, array, allow_pickle=False)) as draft:
        draft.replace(path)
