"""The order in which a folder's files arrived, as every rank and every resumed run sees it."""

import uuid
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

from stepfeed.errors import StateError
from stepfeed.storage.file import File
from stepfeed.storage.journal import JournalFolder

_FORMAT = 1


class Arrival(NamedTuple):
    """A file, as it was when it was taken. Its rows [first, stop) are an episode, if there are any.

    `first` is 0, unless the rows before it came earlier: the file has grown, or was only touched
    or renamed.
    """

    name: str  # from the folder that is followed
    size: int
    modified: int
    digest: str
    first: int
    stop: int
    bad: int  # records that were skipped
    has_tokens: bool

    def is_of(self, file: File) -> bool:
        """Return whether a file of its name has not been written to since."""
        return (self.size, self.modified) == (file.size, file.modified)


class Arrivals:
    """Numbered entries, each a list of arrivals. The first process to write an entry wins."""

    def __init__(self, journal: Path, source: str) -> None:
        self._journal = JournalFolder(journal, source, _FORMAT, "arrivals")
        # Another journal may give the same files another order, so states are tied to this one.
        while (found := self._journal.read("id", lambda entry: str(entry["id"]))) is None:
            if self.read(0) is not None and self._journal.read("id", dict) is None:
                raise StateError(
                    f"{self._journal.path('id')} is missing: restore it, or name a new journal"
                )
            self._journal.propose("id", {"id": uuid.uuid4().hex})
        self.id = found

    def read(self, number: int) -> list[Arrival] | None:
        return self._journal.read(number, lambda entry: [*map(_checked, entry["files"])])

    def since(self, first: int) -> Iterator[list[Arrival]]:
        for number in count(first):
            if (arrivals := self.read(number)) is None:
                return
            yield arrivals

    def propose(self, number: int, arrivals: list[Arrival]) -> bool:
        """Write an entry, and return whether this process was the first to."""
        return self._journal.propose(number, {"files": arrivals})


def _checked(values: list[object]) -> Arrival:
    arrival = Arrival(*values)  # type: ignore[arg-type]
    if list(map(type, values)) != list(Arrival.__annotations__.values()):
        raise TypeError("a field has another type")
    if arrival.digest.strip("0123456789abcdef") or not 0 <= arrival.first <= arrival.stop:
        raise ValueError("a field is out of range")  # the digest becomes a path in the cache
    return arrival
