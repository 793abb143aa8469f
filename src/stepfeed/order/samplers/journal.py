"""Where each `latest` window ended: written once, so that ranks and replays agree."""

from pathlib import Path

from stepfeed._digest import digest
from stepfeed.errors import StateError
from stepfeed.storage.journal import JournalFolder

_FORMAT = 1


class Journal:
    def __init__(self, folder: Path, source: str, fingerprint: str) -> None:
        self._entries = JournalFolder(folder, source, _FORMAT)
        self._store = digest(fingerprint)

    def read(self, window: int, at_least: int) -> int | None:
        """Return the episode at which a window ends, if that has been decided."""
        found = self._entries.read(window, lambda entry: (int(entry["end"]), entry["store"]))
        if found is None:
            return None
        end, store = found
        if store != self._store or end < at_least:
            other = "data" if store != self._store else "window settings"
            path = self._entries.path(window)
            raise StateError(f"{path} is of a run with other {other}: name a new journal")
        return end

    def propose(self, window: int, end: int) -> None:
        """Record where a window ends, unless another process has."""
        self._entries.propose(window, {"store": self._store, "end": end})
