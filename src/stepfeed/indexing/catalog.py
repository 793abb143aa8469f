"""Which shards the cache holds, and whether they can be trusted.

A listing is a small file that names the shards of one task, one file or one whole source. Its key
is a digest of the data's bytes and the settings, so a listing is never stale: it is only unused.
"""

import json
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from stepfeed._digest import digest
from stepfeed.errors import StepfeedError, StoreError
from stepfeed.indexing.settings import IndexSettings
from stepfeed.indexing.stamps import Digests, stamp_of, write_whole

FORMAT = 1

_SECONDS_BEFORE_SAYING_SO = 2
_log = logging.getLogger("stepfeed")


@dataclass(frozen=True)
class Entry:
    """One shard."""

    name: str
    digest: str
    rows: int
    bad: int  # the records that were skipped
    has_tokens: bool
    first_file: int = 0  # the shard numbers its files from this one of the source


def shard_path(cache: Path, name: str) -> Path:
    return cache / "shards" / f"{name}.arrow"


def write_listing(cache: Path, key: str, entries: Sequence[Entry]) -> None:
    shards = [asdict(entry) for entry in entries]
    listing = {"format": FORMAT, "shards": shards, "checksum": digest(key, shards)}
    write_whole(cache / "shards" / f"{key}.json", json.dumps(listing).encode())


class Catalog:
    """The cache, as one source sees it."""

    def __init__(self, settings: IndexSettings, key: str) -> None:
        self.cache = settings.cache
        self.scratch = self.cache / "scratch" / key
        nearest = next(filter(os.path.exists, [self.scratch, *self.scratch.parents]))
        self.writable = os.access(nearest, os.W_OK) and os.path.isdir(nearest)  # noqa: PTH112
        self._settings = settings
        self._key = key
        self._warned = False
        self.digests = Digests(self.cache, key, self.writable)

    def recall(self, key: str) -> list[Entry] | None:
        """Return a listing, if the sizes and times of its shards vouch for them."""
        entries = self._read(key)
        for entry in entries or ():
            path = shard_path(self.cache, entry.name)
            try:
                if self.digests.recall(path, stamp_of(path)) != entry.digest:
                    return None
            except StoreError:
                return None
        return entries

    def check(self, key: str, executor: Executor | None = None) -> list[Entry] | None:
        """Return a listing if its shards are intact, reading those that may have changed."""
        if (entries := self._read(key)) is None:
            return None
        paths = [shard_path(self.cache, entry.name) for entry in entries]
        try:
            digests = self.digests.find(paths, [stamp_of(path) for path in paths], executor)
        except StoreError:
            digests = []
        if digests == [entry.digest for entry in entries]:
            return entries
        if not self._warned:
            self._warned = True
            _log.warning("stepfeed: a shard of %r is damaged or missing", self._settings.source)
        return None

    def adopt(self, entry: Entry) -> None:
        """Trust a new shard, once it is on the disk. Waiting for that here frees its worker."""
        path = shard_path(self.cache, entry.name)
        with path.open("rb") as file:
            os.fsync(file.fileno())
        self.digests.remember(path, stamp_of(path), entry.digest)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Be the only process that works on this source's index."""
        try:
            with ExitStack() as stack:
                if self.writable:
                    stack.enter_context(self._lock())
                    stack.callback(shutil.rmtree, self.scratch, ignore_errors=True)
                    self.digests = Digests(self.cache, self._key, True)  # as the last one left it
                    stack.callback(self.digests.save)
                if self._settings.verify:
                    self.digests.forget()
                yield
        except OSError as error:
            if isinstance(error, StepfeedError):
                raise
            raise StoreError(
                f"indexing source {self._settings.source!r} into {str(self.cache)!r} failed "
                f"({error}): see that it has room and that every worker can write to it, or set "
                "`cache`"
            ) from error

    def _lock(self) -> AbstractContextManager[object]:
        """There is no time limit: the lock is freed when its holder is done, or dead."""
        from filelock import FileLock, Timeout

        lock = FileLock(self.scratch.with_suffix(".lock"))
        try:
            return lock.acquire(timeout=_SECONDS_BEFORE_SAYING_SO)
        except Timeout:
            _log.warning("stepfeed: waiting for another process to index %r", self._settings.source)
            return lock.acquire()

    def _read(self, key: str) -> list[Entry] | None:
        path = self.cache / "shards" / f"{key}.json"
        try:
            listing = json.loads(path.read_bytes())
            is_newer = listing["format"] > FORMAT
            if not is_newer and listing["checksum"] != digest(key, listing["shards"]):
                return None
        except (OSError, ValueError, KeyError, TypeError):
            return None
        if is_newer:
            raise StoreError(
                f"the index {str(path)!r} has format {listing['format']}, newer than this "
                f"release's {FORMAT}: upgrade stepfeed, or set `cache` to another folder"
            )
        entries = [Entry(**shard) for shard in listing["shards"]]
        if self._settings.bad_records == "error" and any(entry.bad for entry in entries):
            return None  # reading the data again will find the record, and name it
        return entries
