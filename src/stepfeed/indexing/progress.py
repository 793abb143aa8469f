"""Shows how far indexing has come."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

_SECONDS_BETWEEN_LINES = 20


@contextmanager
def progress_bar(label: str, size: int | None) -> Iterator[Callable[[int], None]]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield _progress_lines(label, size)
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        redirect_stdout=False,
    ) as bar:
        job = bar.add_task(label, total=size)
        yield partial(bar.advance, job)
        bar.update(job, completed=size)


def _progress_lines(label: str, size: int | None) -> Callable[[int], None]:
    """A job's log gets a line now and then, in place of a bar."""
    done, last = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, last
        done += amount
        if time.monotonic() - last > _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            share = f"{min(done / size, 1):.0%}" if size else f"{done / 1e6:,.0f} MB"
            logging.getLogger("stepfeed").warning("stepfeed: %s: %s", label, share)

    return advance
