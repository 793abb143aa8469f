"""Writing a file of the cache so that a reader sees all of it or none."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_ABANDONED_AFTER = 24 * 3600  # seconds


def can_write(folder: Path) -> bool:
    """Return whether files can be made in a folder, which need not exist yet."""
    nearest = next(filter(os.path.exists, [folder, *folder.parents]))
    return os.access(nearest, os.W_OK) and os.path.isdir(nearest)  # noqa: PTH112


@contextmanager
def partial_in(folder: Path) -> Iterator[Path]:
    """Yield a name that no other process uses, for a file to be written and then renamed."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{uuid.uuid4().hex}.partial"
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def write_whole(path: Path, content: bytes) -> None:
    with partial_in(path.parent) as partial:
        partial.write_bytes(content)
        partial.replace(path)


def remove_abandoned(folder: Path) -> None:
    """Delete what killed processes left. A recent file may be another machine's work."""
    for path in folder.glob("*.partial"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_AFTER:
                path.unlink()


def sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
