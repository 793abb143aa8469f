"""Tells a file's format from its bytes, and from its name only where they leave a doubt."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from stepfeed.errors import DataError, StoreError
from stepfeed.formats.paths import (
    COLUMNAR_SUFFIXES,
    DELIMITERS,
    JSON_SUFFIXES,
    SOURCE_SUFFIXES,
    suffix_of,
)
from stepfeed.indexing.settings import IndexSettings
from stepfeed.readers import columnar, delimited
from stepfeed.readers.blocks import Block, where
from stepfeed.readers.json import line_blocks, value_blocks
from stepfeed.readers.streams import TextStream
from stepfeed.readers.text import text_blocks
from stepfeed.tokenization.shapes import has_fields, needed_columns, wanted_fields

_ARROW = rb"ARROW1\0\0|\xff\xff\xff\xff"
_PARQUET = rb"PAR1(\x15|.*PAR1\Z)"
_REFUSED = (
    (rb"PK\x03\x04", "is a zip archive or a workbook: unpack it, or save it as CSV"),
    (rb"\xd0\xcf\x11\xe0", "is an Office document: save it as CSV or text"),
    (rb"\x93NUMPY", "is a NumPy array: give np.load(path, mmap_mode='r') as the data"),
    (rb"%PDF-\d", "is a PDF: extract its text"),
    (rb"version https://git-lfs\.", "is a Git LFS pointer, and not the data: run `git lfs pull`"),
    (rb".{257}ustar(\0|  \0)", "is a tar archive: unpack it, or give it a source of its own"),
    (f"{_ARROW.decode()}|PAR1\x15".encode(), "is Parquet or Arrow, compressed whole: unpack it"),
)


def read_blocks(path: Path, settings: IndexSettings) -> Iterator[Block]:
    """Yield the blocks of a file in any format."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise StoreError(f"cannot read {where(path)}: {error.strerror}") from error
    with file:
        start = file.read(4096)
        file.seek(0)
        choose = partial(needed_columns, settings=settings)
        if re.match(_PARQUET, start, re.DOTALL):
            yield from columnar.parquet_blocks(path, choose)
        elif re.match(_ARROW, start):
            yield from columnar.arrow_blocks(path, choose)
        else:
            yield from _text_format(TextStream(path, file), settings)


def _text_format(stream: TextStream, settings: IndexSettings) -> Iterator[Block]:
    for mark, reason in _REFUSED:
        if re.match(mark, stream.raw_head, re.DOTALL):
            raise DataError(f"{where(stream.path)} {reason}")
    suffix, head = suffix_of(stream.path), stream.head.lstrip()
    wanted = wanted_fields(settings) or [(column,) for column in settings.columns]
    if suffix in JSON_SUFFIXES or _looks_like_json(head, suffix, wanted):
        return line_blocks(stream) if _is_by_lines(head, suffix) else value_blocks(stream)
    if _is_binary(head[:4096]) or suffix in COLUMNAR_SUFFIXES:
        raw_tokens = " (for raw tokens, give an np.memmap with a row for each sample)"
        raise DataError(
            f"{where(stream.path)} is damaged, or in none of the formats that can be read: JSON, "
            f"CSV, TSV, text, Parquet and Arrow{raw_tokens if suffix == '.bin' else ''}"
        )
    if suffix in DELIMITERS:
        header = delimited.find_header(stream.head, wanted, DELIMITERS[suffix])
        return delimited.row_blocks(stream, header) if header else line_blocks(stream)
    if settings.document == "file" and suffix not in SOURCE_SUFFIXES and _names_field(head, wanted):
        header = delimited.find_header(stream.head, wanted, "\t")
        if header and _is_surely_a_table(header, head):
            return delimited.row_blocks(stream, header)
    return text_blocks(stream, settings.document)


def _is_binary(start: bytes) -> bool:
    """Text may have a stray control character, but not many."""
    return len(re.findall(rb"[\0-\x08\x0e-\x19]", start)) > 1 + len(start) // 32


def _names_field(head: bytes, wanted: Sequence[Sequence[str]]) -> bool:
    """Return whether one of the first lines could be a header, which is quick to rule out."""
    top = b"\n".join(head[:4096].split(b"\n")[:5]).decode(errors="replace").casefold()
    cells = set(re.split(r'[\t,;|"\r\n]', top))
    return any(names[0].casefold() in cells for names in wanted)


def _is_surely_a_table(header: delimited.Header, head: bytes) -> bool:
    """Prose has commas too, but follows them with a space."""
    is_tight = len(header.cells) > 1 and not any(cell[:1] == " " for cell in header.cells)
    return header.has_field and is_tight and header.regularity > 0.9 and b"\n" in head.rstrip()


def _looks_like_json(head: bytes, suffix: str, wanted: Sequence[Sequence[str]]) -> bool:
    """Under the name of another format, it must also have the fields that are asked for."""
    if not (start := re.match(rb"(\[\s*)?(?=\{\s*\")", head)):
        return False
    if suffix not in (".txt", *SOURCE_SUFFIXES):
        return True
    record = _first_value(head[start.end() :])[0]
    return any(has_fields(record, names) for names in wanted)


def _is_by_lines(head: bytes, suffix: str) -> bool:
    first, _, rest = head.partition(b"\n")
    if head.startswith(b"["):  # one array of records, or a list on each line
        if rest.strip():
            return first.rstrip().endswith(b"]") and rest.lstrip().startswith(b"[")
        return bool(re.match(rb'\[\s*(\d|\{\s*"role")', first)) and suffix != ".json"
    # By lines, a bad record can be skipped; so prefer that, unless a value spans lines.
    return first.strip() != b"{" and "\n" not in _first_value(head)[1]


def _first_value(head: bytes) -> tuple[Any, str]:
    text = head.decode(errors="replace")
    try:
        value, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return None, ""
    return value, text[:end]
