"""Writing a file so that it appears whole or not at all."""

import errno
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from stepfeed.errors import StoreError

_IS_WINDOWS = os.name == "nt"  # which syncs only what is open for writing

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


def can_write(folder: Path) -> bool:
    """Return whether files can be made in a folder, which need not exist yet."""
    nearest = next(filter(os.path.exists, [folder, *folder.parents]))
    return os.access(nearest, os.W_OK) and os.path.isdir(nearest)  # noqa: PTH112


@contextmanager
def new_draft(folder: Path) -> Iterator[Path]:
    """Yield a name that no other process uses, for a file to be written and then renamed."""
    path = folder / f"{uuid.uuid4().hex}.draft"
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


@contextmanager
def draft_in(folder: Path, write: Callable[[IO[bytes]], object]) -> Iterator[Path]:
    """Yield a draft that would survive a loss of power, for the caller to give its real name."""
    with new_draft(folder) as path:
        with path.open("xb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        yield path


def write_whole(path: Path, content: bytes) -> None:
    """Write a file that can be made again, so that it need not wait for the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with new_draft(path.parent) as draft:
        draft.write_bytes(content)
        draft.replace(path)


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


def sync(path: Path) -> None:
    """Make a file, or the names in a folder, survive a loss of power."""
    if _IS_WINDOWS and path.is_dir():
        return  # it cannot open a folder
    descriptor = os.open(path, os.O_RDWR if _IS_WINDOWS else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def size_of(path: Path | str) -> int:
    return os.stat(path).st_size  # noqa: PTH116 (a Path is slow)


def remove_abandoned(folder: Path, seconds: float) -> None:
    """Delete the drafts of killed processes. A recent one may be another machine's work."""
    for path in folder.glob("*.draft"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > seconds:
                path.unlink()
