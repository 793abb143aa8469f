"""Where each `latest` window ended: written once, so that ranks and replays agree."""

import json
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from stepfeed._digest import digest
from stepfeed.errors import StateError, StoreError
from stepfeed.storage.drafts import draft_in, publish

_FORMAT = 1


class Journal:
    def __init__(self, folder: Path, source: str, fingerprint: str) -> None:
        self._folder = folder
        self._source = source
        self._store = digest(fingerprint)

    def read(self, window: int, at_least: int) -> int | None:
        """Return the episode at which a window ends, if that has been decided."""
        path = self._path(window)
        try:
            entry = json.loads(path.read_bytes())
            found = entry["format"]
            if found > _FORMAT:
                raise StateError(f"{path} has format {found}, which is newer: upgrade stepfeed")
            end, store = int(entry["end"]), entry["store"]
        except FileNotFoundError:
            return None
        except OSError as error:
            raise StoreError(f"cannot read the journal {path}: {error.strerror}") from error
        except StateError:
            raise
        except (ValueError, KeyError, TypeError):
            raise StateError(f"{path} is damaged: restore it, or name a new journal") from None
        if store != self._store or end < at_least:
            other = "data" if store != self._store else "window settings"
            raise StateError(f"{path} is of a run with other {other}: name a new journal")
        return end

    def propose(self, window: int, end: int) -> None:
        """Record where a window ends, unless another process has."""
        entry = json.dumps({"format": _FORMAT, "store": self._store, "end": end}).encode()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with (
                draft_in(self._folder, lambda file: file.write(entry)) as draft,
                suppress(FileExistsError),
            ):
                publish(draft, self._path(window))
        except StoreError:
            raise
        except OSError as error:
            raise StoreError(
                f"cannot write to the journal {self._folder}: {error.strerror}. It needs a "
                "writable folder that all ranks see"
            ) from error

    def _path(self, window: int) -> Path:
        return self._folder / f"{quote(self._source, safe='')}.{window}.json"
