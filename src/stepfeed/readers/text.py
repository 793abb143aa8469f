"""Plain text: a document for each file, line or paragraph."""

import codecs
import re
from collections.abc import Iterable, Iterator

from stepfeed.readers import blocks
from stepfeed.readers.blocks import Batch, Block, held_block, too_large, where
from stepfeed.readers.streams import TextStream, last_line_end, not_utf8

_UP_TO_LAST_GAP = re.compile(rb".*\n[ \t\r\f\v]*\n", re.DOTALL)


def text_blocks(stream: TextStream, document: str) -> Iterator[Block]:
    if document == "line":
        yield from stream.blocks(last_line_end, _parse_lines)
    elif document == "paragraph":
        yield from stream.blocks(_last_paragraph_end, _parse_paragraphs)
    else:
        text = bytearray()
        for chunk in stream.chunks:
            text += chunk
            if len(text) > blocks.MAX_RECORD_BYTES:
                raise too_large(where(stream.path), "set `document` to line or paragraph")
        batch = _decoded([(0, text.replace(b"\r\n", b"\n"))], unit="")
        yield held_block(batch, stream.progress(), len(text))


def _last_paragraph_end(chunk: bytes) -> int:
    gap = _UP_TO_LAST_GAP.match(chunk)
    return gap.end() if gap else 0


def _lines(first_line: int, text: bytes) -> Iterator[tuple[int, bytes]]:
    # Files that were joined keep their byte-order marks.
    lines = (line.rstrip(b"\r").removeprefix(codecs.BOM_UTF8) for line in text.split(b"\n"))
    return enumerate(lines, first_line)


def _parse_lines(first_line: int, text: bytes) -> Batch:
    return _decoded(_lines(first_line, text))


def _parse_paragraphs(first_line: int, text: bytes) -> Batch:
    paragraphs: dict[int, list[bytes]] = {}
    start = first_line
    for number, line in _lines(first_line, text):
        if line.strip():
            paragraphs.setdefault(start, []).append(line)
        else:
            start = number + 1
    return _decoded((start, b"\n".join(lines)) for start, lines in paragraphs.items())


def _decoded(documents: Iterable[tuple[int, bytes | bytearray]], unit: str = "line") -> Batch:
    records, places, bad = [], [], []
    for place, document in documents:
        if not document or document.isspace():
            continue
        try:
            records.append({"text": document.decode()})
            places.append(place)
        except UnicodeDecodeError as error:
            line = document.count(b"\n", 0, error.start) + 1
            bad.append((place, not_utf8(error) if unit else f"in line {line}, {not_utf8(error)}"))
    return Batch(records, places, unit, bad)
