"""Reads a store that a user may have written, and names the sample that fails."""

from collections.abc import Iterable, Mapping
from typing import Any

from stepfeed._types import Ints
from stepfeed.errors import DataError, StepfeedError, WorkerError
from stepfeed.stores.protocol import HasOrigins, Store


def failure(doing: str, error: Exception) -> WorkerError:
    return WorkerError(f"{doing} failed with {type(error).__name__}: {error}")


def describe_row(store: Store, source: str, row: int) -> str:
    origin = f" ({store.origin(row)})" if isinstance(store, HasOrigins) else ""
    return f"source {source!r}, row {row}{origin}"


def list_rows(source: str, rows: Ints, most: int = 16) -> str:
    more = f" and {len(rows) - most:,} more" if len(rows) > most else ""
    return f"source {source!r}, {', '.join(f'row {row}' for row in rows[:most])}{more}"


def read_rows(store: Store, source: str, rows: Ints) -> list[Any]:
    try:
        given = store.read(rows)
        is_listed = isinstance(given, Iterable) or hasattr(given, "__getitem__")
        samples = list(given) if is_listed and not isinstance(given, Mapping) else None
    except StepfeedError:
        raise
    except Exception as error:
        if len(rows) == 1:
            raise failure(f"reading {describe_row(store, source, int(rows[0]))}", error) from error
        half = len(rows) // 2  # each half raises if it holds the culprit
        read_rows(store, source, rows[:half])
        read_rows(store, source, rows[half:])
        raise failure(f"reading {list_rows(source, rows)}", error) from error
    if samples is None or len(samples) != len(rows):
        found = f"a {type(given).__name__}" if samples is None else f"{len(samples):,} samples"
        raise DataError(
            f"the store of source {source!r} gave {found} for {len(rows):,} rows: `read` must "
            "return a list with one sample for each"
        )
    return samples
