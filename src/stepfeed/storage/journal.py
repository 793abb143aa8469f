"""A folder of small JSON files that are written once, so that ranks and replays agree."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from stepfeed.errors import StateError, StoreError
from stepfeed.storage.drafts import draft_in, publish, sync

Value = TypeVar("Value")


class JournalFolder:
    """One source's entries of one kind. Each kind but the first has a subfolder."""

    def __init__(self, journal: Path, source: str, format: int, kind: str = "") -> None:
        self._folder = journal / kind
        self._source = quote(source, safe="")
        self._format = format

    def path(self, key: int | str) -> Path:
        return self._folder / f"{self._source}.{key}.json"

    def read(self, key: int | str, parse: Callable[[dict[str, Any]], Value]) -> Value | None:
        """Return what `parse` makes of an entry, or None if it has not been written."""
        path = self.path(key)
        try:
            entry = json.loads(path.read_bytes())
            if (found := entry["format"]) > self._format:
                raise StateError(f"{path} has format {found}, which is newer: upgrade stepfeed")
            return parse(entry)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise StoreError(f"cannot read the journal {path}: {error.strerror}") from error
        except StateError:
            raise
        except (ValueError, KeyError, TypeError):
            raise StateError(f"{path} is damaged: restore it, or name a new journal") from None

    def propose(self, key: int | str, entry: dict[str, Any]) -> bool:
        """Write an entry unless another process has, and return whether this one did."""
        text = json.dumps({"format": self._format, **entry}).encode()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with draft_in(self._folder, lambda file: file.write(text)) as draft:
                try:
                    publish(draft, self.path(key))
                except FileExistsError:
                    return False
            sync(self._folder)  # a checkpoint may soon rest on it
        except StoreError:
            raise
        except OSError as error:
            raise StoreError(
                f"cannot write to the journal {self._folder}: {error.strerror}. It needs a "
                "writable folder that all ranks see"
            ) from error
        return True
