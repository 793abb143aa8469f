"""Parquet and Arrow."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from stepfeed.errors import DataError
from stepfeed.indexing.formats import blocks
from stepfeed.indexing.formats.blocks import Batch, Block, held_block, where

# Given a file's columns, it returns those worth reading.
Chooser = Callable[[Sequence[str]], list[str]]


def parquet_blocks(path: Path, choose: Chooser) -> Iterator[Block]:
    import pyarrow.parquet as pq

    with _explained(path, "Parquet"), pq.ParquetFile(path) as file:
        columns = choose(file.schema_arrow.names)
        first_row = 0
        for number in range(file.num_row_groups):
            rows = file.metadata.row_group(number).num_rows
            size = path.stat().st_size * rows // max(file.metadata.num_rows, 1)
            yield Block(partial(_read_row_group, path, columns, number, first_row), size)
            first_row += rows


def _read_row_group(path: Path, columns: list[str], number: int, row: int) -> Iterator[Batch]:
    import pyarrow.parquet as pq

    # A row group may hold gigabytes, so it is streamed too.
    options = {"buffer_size": blocks.BLOCK_BYTES, "pre_buffer": False}
    with (
        _explained(path, "Parquet"),
        pq.ParquetFile(path, page_checksum_verification=True, **options) as file,
    ):
        group = file.metadata.row_group(number)
        rows = min(_rows_a_block(group.num_rows, group.total_byte_size), 4096)
        for part in file.iter_batches(rows, [number], columns, use_threads=False):
            yield from table_batches(pa.Table.from_batches([part]), row)
            row += part.num_rows


def arrow_blocks(path: Path, choose: Chooser) -> Iterator[Block]:
    """Read the file format (Feather) or the stream format, which Hugging Face saves."""
    with _explained(path, "Arrow"), pa.memory_map(str(path)) as source:
        is_file = source.read(6) == b"ARROW1"
        source.seek(0)
        if is_file:
            file = pa.ipc.open_file(source)
            parts = map(file.get_batch, range(file.num_record_batches))
        else:
            parts = pa.ipc.open_stream(source)
        row = 0
        for part in parts:
            table = pa.Table.from_batches([part])
            table.validate(full=True)  # offsets that point outside the file would crash a reader
            for batch in table_batches(table.select(choose(table.column_names)), row):
                yield table_block(batch)
            row += part.num_rows


def table_batches(table: Any, first_row: int) -> Iterator[Batch]:
    """Cut a table into batches of about a block's bytes."""
    rows = _rows_a_block(table.num_rows, table.nbytes)
    for start in range(0, table.num_rows, rows):
        part = table.slice(start, rows)
        yield Batch(part, range(first_row + start, first_row + start + part.num_rows), "row")


def table_block(batch: Batch) -> Block:
    """Copy a batch's rows out of their table: the pickle of a slice holds the whole."""
    batch.records = pa.ipc.open_stream(serialize(batch.records)).read_all()
    return held_block(batch, batch.records.nbytes, batch.records.nbytes)


def serialize(table: Any) -> Any:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def _rows_a_block(rows: int, size: int) -> int:
    return max(rows * blocks.BLOCK_BYTES // max(size, 16 * rows, 1), 1)


@contextmanager
def _explained(path: Path, format: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise DataError(
            f"{where(path)} is damaged, or is not {format} ({str(error)[:200]!r}): copy or "
            "download it again"
        ) from error
