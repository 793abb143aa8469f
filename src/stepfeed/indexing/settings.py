"""What the recipe says about how one source's data is to be read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from numpy.typing import NDArray


@dataclass(frozen=True)
class IndexSettings:
    source: str  # its name, for messages
    cache: Path
    field: str | Mapping[str, str] = "text"  # a dotted name, or {"prompt": ..., "completion": ...}
    tokenizer: Any = None  # "bytes", a hub name, a file or folder, or a loaded tokenizer
    document: Literal["file", "line", "paragraph"] = "file"  # for plain text
    bad_records: Literal["error", "skip"] = "error"
    sizes: NDArray[Any] | str | Callable[[Any], Any] | None = None
    columns: tuple[str, ...] = ()  # numeric fields that the blend or `sizes` will ask for
