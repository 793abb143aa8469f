"""What the recipe says about how one source's data is to be read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from numpy.typing import NDArray

BUILT_IN_MEASURES = ("tokens", "targets", "samples")  # any other `Blend.by` is a column


@dataclass(frozen=True)
class IndexSettings:
    source: str  # its name, for messages
    cache: Path
    # A dotted name, {"prompt": ..., "completion": ...}, or None for whole records.
    field: str | Mapping[str, str] | None = "text"
    tokenizer: Any = None  # "bytes", a hub name, a file or folder, or a loaded tokenizer
    document: Literal["file", "line", "paragraph"] = "file"  # for plain text
    bad_records: Literal["error", "skip"] = "error"
    sizes: NDArray[Any] | str | Callable[[Any], Any] | None = None
    columns: tuple[str, ...] = ()  # numeric fields that the blend or `sizes` will ask for
    keep_text: bool = False  # a function will look at the samples, and may want their text
    verify: bool = False  # check the bytes of every file, whatever its size and times say
