"""A log's folder: what it holds now, and the durable ways to change it.

Readers take no lock. A file appears whole or not at all, and is deleted only once the manifest
has stopped needing it, so a reader that misses a file finds its episodes by looking again.
"""

import errno
import io
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from stepfeed._types import Ints
from stepfeed.errors import StoreError
from stepfeed.storage.drafts import draft_in, publish, size_of, sync
from stepfeed.storage.mapping_pool import MappingCache
from stepfeed.stores.episode_log.manifest import MANIFEST, Entry, Manifest, tail_name
from stepfeed.stores.episode_log.segment import Segment

Result = TypeVar("Result")

_LOCK_PATIENCE = 120.0  # seconds; the lock is held for milliseconds
_FIXES: dict[int | None, str] = {
    **dict.fromkeys(
        (errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "free some disk space or trim the log"
    ),
    errno.ENOLCK: "move the log to a file system with file locks",
}


@dataclass(frozen=True)
class Snapshot:
    """The log at one moment."""

    text: bytes  # of the manifest, to tell when it changes
    manifest: Manifest
    entries: tuple[Entry, ...]  # the manifest's, then the tail

    @property
    def episode_count(self) -> int:
        return self.entries[-1].stop_episode if self.entries else self.manifest.first_episode

    @property
    def row_count(self) -> int:
        return self.entries[-1].stop_row if self.entries else self.manifest.first_row

    @cached_property
    def stop_rows(self) -> Ints:
        return np.array([entry.stop_row for entry in self.entries], np.int64)


class Folder:
    """Its state is replaced and never changed, so threads and forks need no lock to share it."""

    def __init__(self, path: Path, compression: str | None = None) -> None:
        self.path = path
        self.segments = path / "segments"
        self._manifest = path / MANIFEST
        self._mapped = MappingCache(lambda name: Segment.open(path / "segments" / name))
        if not self._manifest.exists():
            self._create(compression)
        self._snapshot = self._without_tail(self._read_manifest())
        self.id = self._snapshot.manifest.id
        self.compression = self._snapshot.manifest.compression
        self._check_tail()

    def look(self) -> Snapshot:
        """Return what the log holds now."""
        snapshot = self._snapshot
        while True:
            snapshot = self._follow_tail(snapshot)
            # Compaction also makes the tail seem to end, but not without changing the manifest.
            if (text := self._read_manifest()) == snapshot.text:
                self._snapshot = snapshot
                return snapshot
            snapshot = self._without_tail(text)
            if snapshot.manifest.id != self.id:
                raise StoreError(f"{self.path} now holds another episode log: open it again")
            self._mapped.keep_only({entry.name for entry in snapshot.entries})

    def consistently(self, action: Callable[[Snapshot], Result]) -> Result:
        """Run `action` on a snapshot, and again on the next if a segment was merged meanwhile."""
        while True:
            snapshot = self.look()
            try:
                return action(snapshot)
            except FileNotFoundError as error:
                if self.look().text == snapshot.text:
                    raise self._lost(error) from error

    def open(self, name: str) -> Segment:
        return self._mapped[name]

    @contextmanager
    def locked(self) -> Iterator[Snapshot]:
        """Keep others from numbering an episode or replacing the manifest."""
        from filelock import FileLock, Timeout

        lock = FileLock(self.path / "append.lock")
        try:
            lock.acquire(timeout=_LOCK_PATIENCE, poll_interval=0.001)
        except Timeout:
            raise StoreError(
                f"another process has held {lock.lock_file} for {_LOCK_PATIENCE:g} s: "
                "resume or end the writer that is suspended"
            ) from None
        try:
            yield self.look()
        finally:
            lock.release()

    def draft(self, write: Callable[[IO[bytes]], object]) -> AbstractContextManager[Path]:
        """Drafts lie among the segments, where upkeep clears away those of dead writers."""
        return draft_in(self.segments, write)

    def update(self, snapshot: Snapshot, **changes: Any) -> None:
        """Replace the manifest of `snapshot`, which must come from `locked`."""
        text = replace(snapshot.manifest, **changes).to_bytes()
        with self.draft(lambda file: file.write(text)) as draft:
            draft.replace(self._manifest)
        sync(self.path)

    @contextmanager
    def explaining(self, action: str) -> Iterator[None]:
        """Turn the system's errors into ours."""
        try:
            yield
        except StoreError:
            raise
        except OSError as error:
            fix = _FIXES.get(error.errno, "check the folder")
            raise StoreError(
                f"cannot {action} the episode log {self.path} ({error.strerror or error}): "
                f"{fix}, then try again. No earlier episode is harmed"
            ) from error

    def _create(self, compression: str | None) -> None:
        text = Manifest(id=uuid.uuid4().hex, compression=compression).to_bytes()
        with self.explaining("create"):
            self.segments.mkdir(parents=True, exist_ok=True)
            if any(self.segments.glob("*.arrow")) and not self._manifest.exists():
                raise StoreError(
                    f"{self.path} has segments but no {MANIFEST}: restore it from a copy, "
                    "or choose another folder"
                )
            with self.draft(lambda file: file.write(text)) as draft, suppress(FileExistsError):
                publish(draft, self._manifest)  # of several who create the log, the first wins
            sync(self.path)
            sync(self.path.parent)

    def _check_tail(self) -> None:
        """Refuse a tail with a file missing, which would pass for the end of the log."""
        with self.explaining("open"):
            # Listed first, so that the look after it knows every append here.
            firsts = [path.stem for path in self.segments.glob("*.arrow") if path.stem.isdecimal()]
        if max(map(int, firsts), default=0) > (count := self.look().episode_count):
            raise self._lost(tail_name(count))

    def _lost(self, segment: object) -> StoreError:
        return StoreError(
            f"episode log {self.path} has lost a segment ({segment}): restore it from a copy"
        )

    def _read_manifest(self) -> bytes:
        try:
            with io.FileIO(self._manifest) as file:  # unbuffered, since every look reads it
                return file.readall()
        except OSError as error:
            raise StoreError(
                f"cannot read {self._manifest} ({error.strerror}): was the log moved or deleted?"
            ) from error

    def _without_tail(self, text: bytes) -> Snapshot:
        manifest = Manifest.from_bytes(text, self._manifest)
        return Snapshot(text, manifest, manifest.entries)

    def _follow_tail(self, snapshot: Snapshot) -> Snapshot:
        episode, row, tail = snapshot.episode_count, snapshot.row_count, []
        with suppress(FileNotFoundError):
            while True:
                name = tail_name(episode)
                size = size_of(f"{self.segments}/{name}")  # a Path is slow
                segment = self.open(name)
                stop_episode = episode + segment.episode_count
                stop_row = row + len(segment.episodes)
                tail.append(Entry(name, episode, stop_episode, row, stop_row, size))
                episode, row = stop_episode, stop_row
        return replace(snapshot, entries=(*snapshot.entries, *tail)) if tail else snapshot
