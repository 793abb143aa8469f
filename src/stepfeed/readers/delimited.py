"""CSV and TSV, as programs write them and as spreadsheets save them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from pydantic_core import from_json

from stepfeed._corrections import Correction
from stepfeed._settings import ReadSettings
from stepfeed.collate.stack import is_numeric
from stepfeed.collate.tokens import LABEL_FIELDS, SURE_FIELDS
from stepfeed.errors import BadRecordError, DataError
from stepfeed.readers.blocks import Block, held_block, in_batches, where
from stepfeed.readers.headers import BLANKS, Header, decoded, filled, find_header
from stepfeed.readers.streams import TextStream, last_line_end, not_utf8, open_text
from stepfeed.storage.file import File

_IN_JSON = {"True": "true", "False": "false", "inf": "Infinity", "nan": "NaN"}
_PRINTED_ARRAY = re.compile(r"\[[-+.\w\s]+\]")
_PYTHON_WORD = re.compile("|".join(_IN_JSON))


def read_blocks(file: File, settings: ReadSettings) -> Iterator[Block]:
    usual = "," if (settings.format or file.suffix[1:]) == "csv" else "\t"
    with open_text(file) as stream:
        if (header := find_header(stream.head, settings, usual)) is None:
            return
        if header.delimiter == "\t" and _quotes_are_text(stream, header):
            header = replace(header, quoting=csv.QUOTE_NONE)
        kept = {name.casefold() for name, kind in (settings.keep or {}).items() if kind != "text"}
        labels = LABEL_FIELDS if header.has_field else SURE_FIELDS
        numbers = [
            name
            for name in (() if settings.field is None else header.names)  # whole records stay text
            if name.casefold() in labels or (name.casefold() in kept and name in header.numbers)
        ]
        for batch, held in in_batches(_records(stream, header, numbers)):
            batch.unread, batch.are_cells = tuple(header.numbers), True
            if header.titles and not header.has_field:
                batch.notices = (f"line {header.line} is taken as the header, below a title",)
            if len(filled(header.cells)) == 1 < len(header.cells) and not header.has_field:
                batch.corrections = (Correction.UNNAMED_COLUMN,)
            yield held_block(batch, stream.progress(), held)


def _quotes_are_text(stream: TextStream, header: Header) -> bool:
    """Some TSV has quoted cells and some has none. Only the whole file can tell which."""
    is_regular, long_row = _survey(stream.file, header)
    if is_regular and (not long_row or len(header.cells) == 1):
        return False
    is_regular_unquoted, _ = _survey(stream.file, replace(header, quoting=csv.QUOTE_NONE))
    if is_regular and is_regular_unquoted:
        raise DataError(
            f"{where(stream.file, 'line', long_row)}: a quote may open a cell of several lines, "
            "or may be text, since each of those lines is also a whole row: save the table as "
            "CSV or JSONL, which leave no doubt"
        )
    return is_regular_unquoted


def _survey(file: File, header: Header) -> tuple[bool, int]:
    """Return whether every row fits the header, and the line of the first multi-line row, or 0."""
    long_row = 0
    with open_text(file) as stream, suppress(csv.Error):
        reader = header.reader(_body(stream, header))
        for number, cells in enumerate(reader, 1):
            if len(cells) != len(header.cells) and filled(cells):
                return False, 0
            if not long_row and reader.line_num > number:
                long_row = header.line + number
        return True, long_row
    return False, 0


def _body(stream: TextStream, header: Header) -> Iterator[str]:
    """Yield the lines below the header, counted as `find_header` counts them."""
    runs = (io.StringIO(decoded(text), newline="") for _, text in stream.cut(last_line_end))
    return islice(chain.from_iterable(runs), header.line, None)


def _records(
    stream: TextStream, header: Header, numbers: list[str]
) -> Iterator[tuple[int, Any, int]]:
    names = header.names
    place = where(stream.file, "line", header.line)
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
                    f"{where(stream.file, 'line', line)}: a quote is not closed, or its cell is "
                    f"too long ({error}): mend it, since the rows after it cannot be found"
                ) from None
            yield line, BadRecordError(f"a quote inside quotes must be doubled ({error})"), 1
            continue
        if cells is None:
            return
        text = "".join(cells)
        is_blank = not text.strip(BLANKS) and cells != [""]  # two quotes are a value
        is_header = cells == header.cells and len(cells) > 1  # as where files were joined
        if not (is_blank or is_header):
            record = _encoding_error(text) or _record(names, header.lists, numbers, cells)
            yield line, record, len(text) + 16 * len(cells)


def _encoding_error(text: str) -> BadRecordError | None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return BadRecordError(not_utf8(error))
    return None


def _record(names: list[str], lists: list[str], numbers: list[str], cells: list[str]) -> Any:
    if len(cells) != len(names) and any(names[len(cells) :] or filled(cells[len(names) :])):
        return BadRecordError(
            f"the row has {len(cells)} cells and the header has {len(names)} (a cell that holds "
            "a delimiter or a line break needs quotes)"
        )
    record: dict[str, Any] = dict(zip(names, cells, strict=False))
    record.pop("", None)
    for name in numbers:
        with suppress(ValueError):
            record[name] = _numbers(record[name])
    for name in lists:
        with suppress(ValueError):
            if isinstance(cell := record[name], str) and cell[:1] == "[":
                record[name] = from_json(_with_commas(cell))
    return record


def _with_commas(cell: str) -> str:
    """pandas writes an array as NumPy prints it. One that is shortened with "..." stays bad."""
    if not _PRINTED_ARRAY.fullmatch(cell):
        return cell
    return f"[{','.join(re.sub(r'[.]$', '.0', number) for number in cell[1:-1].split())}]"


def _numbers(cell: str) -> Any:
    """Return a number or a list of them, as JSON or Python writes it; None for an empty cell."""
    value = from_json(
        _PYTHON_WORD.sub(lambda word: _IN_JSON[word[0]], _with_commas(cell)) or "null"
    )
    return value if value is None or is_numeric(value) else cell
