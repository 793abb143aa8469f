"""A progress bar that counts things."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial


@contextmanager
def progress_bar(
    title: str, total: int | None, *, shown: bool, transient: bool = False
) -> Iterator[Callable[[int], None]]:
    """Show a bar on stderr while the block runs. Yields what adds to its count."""
    if not shown:
        yield lambda done: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=transient, redirect_stdout=False) as bar:
        yield partial(bar.advance, bar.add_task(title, total=total))
