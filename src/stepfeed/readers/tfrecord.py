"""TFRecord files of tf.Example: plain, zlib or gzip.

A record is its length (uint64), the length's checksum, its bytes, and their checksum.
"""

import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import google_crc32c

from stepfeed._settings import ReadSettings
from stepfeed.collate.tokens import MASKS
from stepfeed.errors import BadRecordError, DataError
from stepfeed.readers import blocks
from stepfeed.readers.rows import Layout, Row, row_blocks
from stepfeed.storage.compression import CutShortError, deflated, inflated
from stepfeed.storage.file import File

UNIT = "item"

_HEADER = struct.Struct("<QI")
_CRC = struct.Struct("<I")


def is_tfrecord(start: bytes) -> bool:
    """Return whether a file's first bytes are those of a record, compressed or not."""
    if deflated(start) and not _is_header(start):
        with suppress(zlib.error):
            start = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(start, _HEADER.size)
    return _is_header(start)


def marks_its_end(file: File) -> bool:
    """A plain file does not: cut between two records, it looks whole."""
    return not _is_header(file.read(0, _HEADER.size))


def read_rows(file: File, layout: Layout) -> Iterator[Row]:
    from stepfeed.stores import tf_example  # protobuf is slow to import

    # A tf.Example does not tell a number from a list of one. Its file's other records may.
    layout["lists"] = lists = dict.fromkeys(("input_ids", *MASKS), True)
    for number, record in enumerate(_records(file)):
        if isinstance(record, bytes):
            try:
                lists |= dict.fromkeys(tf_example.list_features(record), True)
                if not number:
                    layout["minigo"] = tf_example.is_minigo_move(record)
            except ValueError as error:
                record = BadRecordError(str(error))
        yield record


def decoder(layout: Layout) -> Callable[[bytes], dict[str, Any]]:
    from stepfeed.stores import tf_example

    schema = dict.fromkeys(layout["lists"], tf_example.LIST)
    arrays = tf_example.MINIGO_SCHEMA if layout.get("minigo") else {}
    return partial(tf_example.decode_example, schema=schema | arrays)


def read_blocks(file: File, settings: ReadSettings) -> Iterator[blocks.Block]:
    return row_blocks(file, read_rows, decoder, UNIT)


def _records(file: File) -> Iterator[Row]:
    with file.open() as raw:
        start = raw.read(_HEADER.size)
        raw.seek(0)
        if not start and not file.name.lower().endswith((".tfrecord", ".tfrecords")):
            raise CutShortError.of(file)  # no compressed stream is empty
        stream = inflated(file, raw) if deflated(start) and not _is_header(start) else raw
        number = 0
        while header := stream.read(_HEADER.size):
            if len(header) < _HEADER.size:
                raise CutShortError.of(file)
            if not _is_header(header):
                what = f"is damaged at item {number:,}" if number else "is not a TFRecord file"
                raise DataError(
                    f"{file} {what} (a record's length fails its checksum): copy it again, or "
                    "remove it. TFRecords may be plain, zlib or gzip"
                )
            if (length := _HEADER.unpack(header)[0]) > blocks.MAX_RECORD_BYTES:
                raise blocks.too_large(blocks.where(file, UNIT, number))
            record, crc = stream.read(length), stream.read(_CRC.size)
            if len(crc) < _CRC.size:
                raise CutShortError.of(file)
            is_intact = _CRC.unpack(crc)[0] == _masked_crc(record)
            yield record if is_intact else BadRecordError("it fails its checksum (CRC)")
            number += 1


def _is_header(start: bytes) -> bool:
    return len(start) >= _HEADER.size and _HEADER.unpack_from(start)[1] == _masked_crc(start[:8])


def _masked_crc(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
