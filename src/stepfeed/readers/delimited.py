"""CSV and TSV, as programs write them and as spreadsheets save them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from stepfeed.errors import DataError
from stepfeed.readers import blocks
from stepfeed.readers.blocks import Block, held_block, in_batches, where
from stepfeed.readers.streams import TextStream, last_line_end, not_utf8
from stepfeed.tokenization.shapes import LIST_FIELDS, BadRecordError

_ROWS_TO_LOOK_AT = 64
_BLANKS = " \t\x1a"  # DOS ends a file with Ctrl-Z
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,:/ -]*")  # or a date
_LIST = re.compile(r'\[\s*(\d+\s*,[\d\s,]*|\{\s*"(role|content|from)".*)\]', re.DOTALL)
_MOST_TITLE_LINES = 3


@dataclass(frozen=True)
class Header:
    """The row that names the columns, and how the rows are written."""

    line: int
    cells: list[str]
    delimiter: str
    has_field: bool  # it names what the recipe asks for
    regularity: float  # the share of the next rows that are as wide
    lists: list[str]  # the columns that hold tokens or messages, as JSON
    quoting: Any = csv.QUOTE_MINIMAL

    def reader(self, lines: Iterable[str]) -> Any:
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=self.quoting,
            skipinitialspace=all(cell[:1] == " " for cell in self.cells[1:] or [""]),
            strict=True,
        )


def find_header(head: bytes, wanted: Sequence[Sequence[str]], usual: str) -> Header | None:
    """Return the best reading of a file's first rows; by the `usual` delimiter if it is a tie."""
    csv.field_size_limit(max(csv.field_size_limit(), blocks.MAX_RECORD_BYTES))
    text = _decoded(head)
    headers = (_header_by(text, wanted, delimiter) for delimiter in (usual, ",", "\t", ";", "|"))
    return max(
        filter(None, headers),
        key=lambda header: (header.has_field, len(header.cells) > 1 and header.regularity + 1),
        default=None,
    )


def _header_by(text: str, wanted: Sequence[Sequence[str]], delimiter: str) -> Header | None:
    def has_field(cells: list[str]) -> bool:
        names = {_name(cell).casefold() for cell in cells}
        return any(names >= {name.casefold() for name in field} for field in wanted)

    def could_head(cells: list[str]) -> bool:
        return len(cells) == width and len(_filled(cells)) >= min(width, 2)

    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    rows = {}
    with suppress(csv.Error):
        for cells in islice(filter(_filled, reader), _ROWS_TO_LOOK_AT):
            rows[reader.line_num] = cells
    if not rows:
        return None
    widths = Counter(map(len, rows.values()))
    width = max(widths, key=lambda width: (widths[width], width))
    # A title may stand above the header, and may even be the field's name.
    named = [
        line for line, cells in rows.items() if has_field(cells) and not _is_values(rows, line)
    ]
    lines = [line for line in named[:2] if could_head(rows[line])] or named
    line = (lines or [line for line, cells in rows.items() if could_head(cells)] or [*rows])[0]
    alike = [len(cells) == len(rows[line]) for below, cells in rows.items() if below >= line]
    lists = _list_columns(rows[line], [rows[below] for below in rows if below > line], wanted)
    return Header(line, rows[line], delimiter, bool(named), sum(alike) / len(alike), lists)


def _is_values(rows: dict[int, list[str]], line: int) -> bool:
    """Tell a header below a title from a row with the field's name as a value, such as a kind."""
    row = rows[line]
    above = [cells for number, cells in reversed(rows.items()) if number < line]
    above = list(takewhile(lambda cells: len(cells) == len(row), above))
    if len(row) == 1:
        return len(above) > _MOST_TITLE_LINES
    headers = [cells for cells in above if len(_filled(cells)) > 1]
    below = [cells for number, cells in rows.items() if number > line and len(cells) == len(row)]
    columns = zip(row, *below, strict=True) if below else ()
    if over_numbers := [top for top, *rest in columns if all(map(_NUMBER.fullmatch, rest))]:
        return bool(headers) and all(map(_NUMBER.fullmatch, over_numbers))
    if len(above) == 1 and line - 1 not in rows:  # an empty row sets a title off
        return False
    return any(
        not any(cell[:1] == " " or _NUMBER.fullmatch(cell) for cell in cells) for cells in headers
    )


def _list_columns(
    header: list[str], rows: list[list[str]], wanted: Sequence[Sequence[str]]
) -> list[str]:
    """Return the columns that hold JSON lists: by their names, or by most of their first cells."""
    asked_for = {name.casefold() for field in wanted for name in field}

    def holds_lists(column: int, name: str) -> bool:
        votes = (_LIST.fullmatch(cells[column]) for cells in rows if column < len(cells))
        return name in LIST_FIELDS or (name in asked_for and 2 * sum(map(bool, votes)) > len(rows))

    names = map(_name, header)
    return [name for column, name in enumerate(names) if holds_lists(column, name.casefold())]


def _name(cell: str) -> str:
    return cell.strip().strip('"')


def _filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip(_BLANKS)]


def row_blocks(stream: TextStream, header: Header) -> Iterator[Block]:
    if header.delimiter == "\t" and _quotes_are_text(stream, header):
        header = replace(header, quoting=csv.QUOTE_NONE)
    for batch, held in in_batches(_records(stream, header)):
        yield held_block(batch, stream.progress(), held)


def _quotes_are_text(stream: TextStream, header: Header) -> bool:
    """Some TSV has quoted cells and some has none. Only the whole file can tell which."""
    is_regular, long_row = _survey(stream.path, header)
    if is_regular and (not long_row or len(header.cells) == 1):
        return False
    is_regular_unquoted, _ = _survey(stream.path, replace(header, quoting=csv.QUOTE_NONE))
    if is_regular and is_regular_unquoted:
        raise DataError(
            f"{where(stream.path, 'line', long_row)}: a quote may open a cell of several lines, "
            "or may be text, since each of those lines is also a whole row: save the table as "
            "CSV or JSONL, which leave no doubt"
        )
    return is_regular_unquoted


def _survey(path: Path, header: Header) -> tuple[bool, int]:
    """Return whether every row fits the header, and the line of the first multi-line row, or 0."""
    long_row = 0
    with path.open("rb") as file, suppress(csv.Error):
        reader = header.reader(_body(TextStream(path, file), header))
        for number, cells in enumerate(reader, 1):
            if len(cells) != len(header.cells) and _filled(cells):
                return False, 0
            if not long_row and reader.line_num > number:
                long_row = header.line + number
        return True, long_row
    return False, 0


def _body(stream: TextStream, header: Header) -> Iterator[str]:
    """Yield the lines below the header, counted as `find_header` counts them."""
    runs = (io.StringIO(_decoded(text), newline="") for _, text in stream.cut(last_line_end))
    return islice(chain.from_iterable(runs), header.line, None)


def _decoded(text: bytes) -> str:
    lines = text.replace(b"\r\n", b"\n").decode(errors="surrogateescape")
    return lines.removeprefix("\ufeff").replace("\n\ufeff", "\n")  # the marks of joined files


def _records(stream: TextStream, header: Header) -> Iterator[tuple[int, Any, int]]:
    names = list(map(_name, header.cells))
    place = where(stream.path, "line", header.line)
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise DataError(f"{place}: two columns are named {twice[0]!r}: rename one")
    if error := _encoding_error("".join(names)):
        raise DataError(f"{place}: {error}")
    reader = header.reader(_body(stream, header))
    while True:
        line = header.line + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if header.line + reader.line_num > line:
                raise DataError(
                    f"{where(stream.path, 'line', line)}: a quote is not closed, or its cell is "
                    f"too long ({error}): mend it, since the rows after it cannot be found"
                ) from None
            yield line, BadRecordError(f"a quote inside quotes must be doubled ({error})"), 1
            continue
        if cells is None:
            return
        text = "".join(cells)
        is_blank = not text.strip(_BLANKS) and cells != [""]  # two quotes are a value
        is_header = cells == header.cells and len(cells) > 1  # as where files were joined
        if not (is_blank or is_header):
            record = _encoding_error(text) or _record(names, header.lists, cells)
            yield line, record, len(text) + 16 * len(cells)


def _encoding_error(text: str) -> BadRecordError | None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return BadRecordError(not_utf8(error))
    return None


def _record(names: list[str], lists: list[str], cells: list[str]) -> Any:
    if len(cells) != len(names) and any(names[len(cells) :] or _filled(cells[len(names) :])):
        return BadRecordError(
            f"the row has {len(cells)} cells and the header has {len(names)} (a cell that holds "
            "a delimiter or a line break needs quotes)"
        )
    record: dict[str, Any] = dict(zip(names, cells, strict=False))
    record.pop("", None)
    for name in lists:
        with suppress(ValueError):
            record[name] = from_json(record[name]) if record[name][:1] == "[" else record[name]
    return record
