"""Writing a file so that it appears whole or not at all, even if the power fails."""

import errno
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from stepfeed.errors import StoreError

# What file systems without hard links answer: FAT, many SMB shares, and buckets under FUSE.
_NO_LINKS = (
    errno.EPERM,
    errno.EACCES,
    errno.ENOTSUP,
    errno.EOPNOTSUPP,
    errno.ENOSYS,
    errno.EXDEV,
    errno.EMLINK,
    errno.EINVAL,
)


@contextmanager
def draft_in(folder: Path, write: Callable[[IO[bytes]], object]) -> Iterator[Path]:
    """Yield a file that is safely on the disk, for the caller to give its real name."""
    path = folder / f"{uuid.uuid4().hex}.draft"
    try:
        with path.open("xb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        yield path
    finally:
        path.unlink(missing_ok=True)


def publish(draft: Path, path: Path) -> None:
    """Give a draft its name. Unlike a rename, this raises FileExistsError if the name is taken."""
    try:
        os.link(draft, path)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        raise StoreError(
            f"cannot write in {path.parent}, since its file system makes no hard links "
            f"({error.strerror}): use a folder on one that does, such as a local disk or NFS"
        ) from error


def sync_folder(path: Path) -> None:
    """Make the names in a folder survive a loss of power."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def size_of(path: Path | str) -> int:
    return os.stat(path).st_size  # noqa: PTH116 (a Path is slow)


def seconds_since_written(path: Path) -> float:
    return time.time() - path.stat().st_mtime
