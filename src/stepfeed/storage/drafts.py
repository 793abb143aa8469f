"""Writing a file so that it appears whole or not at all, even if the power fails."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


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
