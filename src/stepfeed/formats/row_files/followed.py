"""A folder that actors keep writing to, as a store that grows. Each file is an episode."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stepfeed._settings import ReadSettings
from stepfeed._types import Ints
from stepfeed.collate.tokens import length_of
from stepfeed.errors import SettingError, StateError, StoreError
from stepfeed.formats.episode_files import FileEpisodes
from stepfeed.formats.row_files.arrivals import Arrival, Arrivals
from stepfeed.formats.row_files.copies import Copies
from stepfeed.formats.row_files.store import Part, Parts
from stepfeed.formats.row_files.watching import Watcher
from stepfeed.storage.drafts import can_write
from stepfeed.storage.file import File
from stepfeed.storage.listing import is_file
from stepfeed.stores.dataset import Dataset
from stepfeed.stores.protocol import Column, LazyColumn

# A listing that takes longer than this is followed by a rest, so that it cannot starve training.
_SLOW_LISTING = 0.25  # seconds
_REST = 4  # times as long as the listing took

_looking = threading.RLock()  # not the store's own, which could then not be pickled


class _Snapshot(NamedTuple):
    """What the journal's first entries come to."""

    entries: int
    parts: Parts
    bad: int = 0
    has_tokens: bool = False


class FollowedFolder:
    """The journal alone says what it holds. `episode_count` looks for files, and adds to that."""

    def __init__(self, patterns: Sequence[str], settings: ReadSettings) -> None:
        assert settings.journal is not None
        self._journal = settings.journal
        # If so, even an excluded row is read.
        self._plans_by_rows = bool(settings.filter_fields or settings.columns or settings.keep_text)
        self._copies = Copies(settings.cache)
        self._watcher = Watcher(patterns, self._copies, replace(settings, executor=None))
        self._arrivals = Arrivals(settings.journal, settings.source)
        self.fingerprint = self._arrivals.id
        self._known: dict[str, list[Arrival]] = {}
        self._freed: set[str] = set()  # deleted files whose copies are deleted too
        self._rests_until = 0.0
        self._snapshot = _Snapshot(0, Parts(self._copies, [], FileEpisodes(np.zeros(1, np.int64))))
        self._catch_up()

    def __len__(self) -> int:
        return len(self._catch_up().parts)

    def is_finished(self) -> bool:
        return False

    def episode_count(self) -> int:
        with _looking:
            may_write = can_write(self._journal)  # a finished run's can still be replayed
            while may_write and time.monotonic() >= self._rests_until and not self._look():
                pass
            return len(self._catch_up().parts.parts)

    def episode_rows(self, first: int, stop: int, /) -> range:
        parts = self._snapshot.parts
        if stop > len(parts.parts) and stop > len((parts := self._catch_up().parts).parts):
            raise StateError(
                f"the run has reached episode {stop:,}, but the journal {self._journal} knows only "
                f"{len(parts.parts):,}: restore the journal that was saved with the state"
            )
        return parts.episodes.episode_rows(first, stop)

    def episodes_of(self, rows: Ints, /) -> Ints:
        return self._holding(rows).episodes.episodes_of(rows)

    def read(self, rows: Ints, /) -> Sequence[Any]:
        may_exclude = not (self._plans_by_rows or self._snapshot.has_tokens)
        return self._holding(rows).read(rows, self._moved_to, may_exclude)

    @property
    def sizes(self) -> Column:
        """The length of each row's `input_ids`, or 1 without them, as in an episode log."""
        return LazyColumn(self._sizes)

    def origin(self, row: int, /) -> str:
        return self._holding(np.array([row])).origin(row)

    def losses(self) -> dict[str, int]:
        counts = {
            "bad_records": self._snapshot.bad,
            "unfinished_files": len(self._watcher.abandoned),
        }
        return {name: count for name, count in counts.items() if count}

    def stale_files(self, before: int, /) -> list[Path]:
        """Return the files that are still there, and hold nothing from episode `before` on."""
        with _looking:
            needed = self._catch_up().parts.parts[before:]
            urls, digests = {part.url for part in needed}, {part.digest for part in needed}
            stale = []
            for name in self._known.keys() - self._freed:
                url, arrivals = self._watcher.root + name, self._known[name]
                # A renamed file's episode has its old name, so only the digest can tell.
                renamed = (each.digest for each in arrivals if each.first == each.stop)
                if url not in urls and digests.isdisjoint(renamed):
                    with suppress(StoreError):  # it is gone
                        if arrivals[-1].is_of(File.at(url)):
                            stale.append(Path(url))
            return sorted(stale)

    def needed_files(self, first: int, /) -> list[Path]:
        """Return the files that are not stale. The journal may not have them all yet."""
        with _looking:
            files = {Path(file.url) for file in self._watcher.list_files().values()}
            return sorted(files.difference(self.stale_files(first)))

    def remaining_episodes(self) -> list[bool]:
        """Return whether each of the journal's episodes still has its file, by any name."""
        with _looking:
            parts, files = self._catch_up().parts.parts, self._watcher.list_files()
            digests = set()
            for name in self._known.keys() & files.keys():
                for arrival in reversed(self._known[name]):
                    digests.add(arrival.digest)
                    if not arrival.first:  # it took the place of the earlier ones
                        break
            return [part.digest in digests for part in parts]

    def _sizes(self, rows: Ints) -> Ints:
        if not self._snapshot.has_tokens:
            return np.ones(len(rows), np.int64)
        lengths = (length_of(sample.get("input_ids")) for sample in self.read(rows))
        return np.array([1 if length is None else length for length in lengths], np.int64)

    def _holding(self, rows: Ints) -> Parts:
        parts = self._snapshot.parts
        return parts if rows.max(initial=-1) < len(parts) else self._catch_up().parts

    def _look(self) -> bool:
        """Journal the files that have arrived. Return False if another process came between."""
        entries, began = self._catch_up().entries, time.monotonic()
        files = self._watcher.list_files()
        took = time.monotonic() - began
        arrivals = self._watcher.find_arrivals(files, self._known)
        if arrivals and not self._arrivals.propose(entries, arrivals):
            return False
        if gone := self._known.keys() - files.keys() - self._freed:
            present = (old for name in files for old in self._known.get(name, ()))
            needed = {arrival.digest for arrival in (*present, *arrivals)}
            for digest in {old.digest for name in gone for old in self._known[name]} - needed:
                self._copies.remove(digest)
            self._freed |= gone
        if took > _SLOW_LISTING:
            self._rests_until = time.monotonic() + _REST * took
        return True

    def _catch_up(self) -> _Snapshot:
        """Read the journal's new entries. After a Ctrl-C, it does no harm to read them again."""
        with _looking:
            old = self._snapshot
            if not (entries := list(self._arrivals.since(old.entries))):
                return old
            arrivals = [arrival for entry in entries for arrival in entry]
            for arrival in arrivals:
                self._known.setdefault(arrival.name, []).append(arrival)
                self._freed.discard(arrival.name)
            new = [
                Part(self._watcher.root + each.name, each.size, each.digest, each.first, each.stop)
                for each in arrivals
                if each.stop > each.first
            ]
            episodes = old.parts.episodes.followed_by([part.stop - part.first for part in new])
            self._snapshot = _Snapshot(
                old.entries + len(entries),
                Parts(self._copies, [*old.parts.parts, *new], episodes),
                old.bad + sum(each.bad for each in arrivals),
                old.has_tokens or any(each.has_tokens for each in arrivals),
            )
            return self._snapshot

    def _moved_to(self, part: Part) -> list[str]:
        if is_file(part.url):
            return []
        with _looking:
            self.episode_count()  # which notices a rename
            names = (name for name, each in self._known.items() if each[-1].digest == part.digest)
            return [self._watcher.root + name for name in names]


def follow(patterns: Sequence[str], settings: ReadSettings) -> Dataset:
    if settings.field not in ("text", "input_ids", None):
        raise SettingError(
            f"source {settings.source!r} follows a folder, whose records are not tokenized or "
            "renamed: remove `field`, and have the actors write any tokens as `input_ids`"
        )
    store = FollowedFolder(patterns, settings)
    if settings.verify:  # `stepfeed index` copies what is there, ahead of the run
        store.episode_count()
    return Dataset.of(store, settings.source)
