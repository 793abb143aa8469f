"""Usual mistakes in how a table was saved, as its first records show them."""

from collections.abc import Sequence
from typing import Any

_ADD_HEADER = "add a first line that names the columns"


def is_whole_frame(records: Sequence[Any]) -> bool:
    """Return whether the one record is a table, as pandas' `to_json` writes it by default."""
    if len(records) != 1 or not isinstance(record := records[0], dict) or not record:
        return False
    return record.keys() == {"columns", "index", "data"} or all(
        isinstance(column, dict) and column and all(str(key).isdecimal() for key in column)
        for column in record.values()
    )


def header_advice(first: Any, are_cells: bool) -> str:
    """Return a sentence for an error about a missing field, if a header may be what is missing."""
    if are_cells:
        return (
            f". But if those are values, the file has no header: {_ADD_HEADER}, or its first row "
            "is lost"
        )
    text = first.get("text") if isinstance(first, dict) and len(first) == 1 else None
    if isinstance(text, str) and "\t" in text.partition("\n")[0]:
        return f". But if it is a table with tabs, {_ADD_HEADER}, and set `format: tsv`"
    return ""
