"""Writing to a terminal, where users' text must stay text."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


@dataclass(frozen=True)
class Grid:
    """A table of texts, for a terminal or a page."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    words: tuple[int, ...] = (0,)  # the columns that are not numbers


def printable(text: str) -> str:
    r"""Spell out every character that a terminal would act on.

    >>> print(printable("red\x1b[31m\n"))
    red\x1b[31m\n
    """
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def console(file: IO[str] | None = None) -> Console:
    """Return a console that reads no markup and, into a pipe, neither colours nor wraps."""
    to_terminal = (file or sys.stdout).isatty()
    return Console(
        file=file,
        force_terminal=to_terminal,
        width=None if to_terminal else 100_000,
        markup=False,
        emoji=False,
        highlight=False,
    )


def print_grid(out: Console, grid: Grid) -> None:
    lines = box.SIMPLE_HEAD if out.is_terminal else None
    table = Table(box=lines, show_edge=False, pad_edge=False, padding=(0, 0 if lines else 1))
    for number, title in enumerate(grid.header):
        table.add_column(
            title, justify="left" if number in grid.words else "right", overflow="fold"
        )
    for row in grid.rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    with out.capture() as drawn:
        out.print(table)
    out.file.writelines(f"{line.rstrip()}\n" for line in drawn.get().splitlines())
