"""Parquet and Arrow."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from stepfeed.errors import DataError
from stepfeed.readers import blocks
from stepfeed.readers.blocks import Batch, Block, held_block, where

# Given a file's columns, it returns those worth reading.
Chooser = Callable[[Sequence[str]], list[str]]

_FEW_ROW_GROUPS = 16
END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def parquet_blocks(path: Path, choose: Chooser) -> Iterator[Block]:
    import pyarrow.parquet as pq

    with _explained(path, "Parquet"), pq.ParquetFile(path) as file:
        columns = choose(file.schema_arrow.names)
        counts = [file.metadata.row_group(number).num_rows for number in range(file.num_row_groups)]
    bytes_a_row = path.stat().st_size / max(sum(counts), 1)
    first_row = 0
    for number, rows in enumerate(counts):
        read = partial(_read_row_group, path, columns, number, first_row)
        if len(counts) > _FEW_ROW_GROUPS:
            yield Block(read, round(rows * bytes_a_row))
        else:  # too few to share among the workers
            yield from (table_block(batch, bytes_a_row) for batch in read())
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
        end = row + group.num_rows
        for part in file.iter_batches(rows, [number], columns, use_threads=False):
            yield from table_batches(_validated(part), row)
            row += part.num_rows
        if row != end:
            raise OSError("a row group has fewer rows than it should")


def arrow_blocks(path: Path, choose: Chooser) -> Iterator[Block]:
    """Read the file format (Feather) or the stream format, which Hugging Face saves."""
    with _explained(path, "Arrow"), pa.memory_map(str(path)) as source:
        is_file = source.read(6) == b"ARROW1"
        source.seek(0)
        if not is_file and source.read_at(8, max(source.size() - 8, 0)) != END_OF_STREAM:
            raise OSError("it is cut short")
        if is_file:
            file = pa.ipc.open_file(source)
            parts = map(file.get_batch, range(file.num_record_batches))
        else:
            parts = pa.ipc.open_stream(source)
        row = 0
        for part in parts:
            table = _validated(part.select(choose(part.schema.names)))
            yield from map(table_block, table_batches(table, row))
            row += part.num_rows


def table_batches(table: Any, first_row: int) -> Iterator[Batch]:
    """Cut a table into batches of about a block's bytes."""
    plain = pa.schema(map(_without_views, table.schema))
    # Older versions of pyarrow cannot give the `nbytes` of views.
    size = table.nbytes if plain == table.schema else table.get_total_buffer_size()
    rows = _rows_a_block(table.num_rows, size)
    for start in range(0, table.num_rows, rows):
        part = table.slice(start, rows)
        part = part if plain == part.schema else part.cast(plain)
        yield Batch(part, range(first_row + start, first_row + start + part.num_rows), "row")


def _without_views(field: Any) -> Any:
    """Polars saves strings as views, of which any slice holds the bytes of the whole."""
    kind = field.type
    if pa.types.is_string_view(kind):
        kind = pa.large_string()
    elif pa.types.is_binary_view(kind):
        kind = pa.large_binary()
    elif pa.types.is_struct(kind):
        kind = pa.struct(list(map(_without_views, kind)))
    elif pa.types.is_list(kind):
        kind = pa.list_(_without_views(kind.value_field))
    elif pa.types.is_large_list(kind):
        kind = pa.large_list(_without_views(kind.value_field))
    return field.with_type(kind)


def table_block(batch: Batch, bytes_a_row: float = 0) -> Block:
    """Copy a batch's rows out of their table: the pickle of a slice holds the whole."""
    batch.records = pa.ipc.open_stream(serialize(batch.records)).read_all()
    held = batch.records.nbytes
    return held_block(batch, round(len(batch.places) * bytes_a_row) or held, held)


def serialize(table: Any) -> Any:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def _validated(part: Any) -> Any:
    part.validate(full=True)  # offsets that point outside the file would crash the process
    return pa.Table.from_batches([part])


def _rows_a_block(rows: int, size: int) -> int:
    return max(rows * blocks.BLOCK_BYTES // max(size, 16 * rows, 1), 1)


@contextmanager
def _explained(path: Path, format: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError, KeyError) as error:
        raise DataError(
            f"{where(path)} is damaged, or is not {format} ({str(error)[:200]!r}): copy or "
            "download it again"
        ) from error
