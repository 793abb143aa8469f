"""Digests of files' bytes, remembered for as long as a file's size and times stay the same."""

import json
import os
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

import xxhash

from stepfeed.errors import StoreError
from stepfeed.indexing.progress import progress_bar

_JOBS = 256
_WORTH_A_BAR = 4 << 30


class Stamp(NamedTuple):
    size: int
    modified: int
    changed: int  # also moves when a tool sets `modified` back, but so it does on chmod


def stamp_of(path: Path) -> Stamp:
    try:
        status = path.stat()
    except OSError as error:
        raise StoreError(f"cannot read {str(path)!r}: {error.strerror}") from error
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class Digests:
    """One source's memo. Files go by their path from the cache, so the two can move together."""

    def __init__(self, cache: Path, key: str, writable: bool) -> None:
        self._cache = cache
        self._path = cache / "stamps" / f"{key}.v1.json"
        self._trusted_parts = 3 if writable else 2  # or one chmod would slow every later start
        self._folders: dict[str, str] = {}
        self.forget()
        with suppress(OSError, ValueError, TypeError):
            self._memo.update(json.loads(self._path.read_bytes()))

    def forget(self) -> None:
        self._memo: dict[str, list[int | str]] = {}

    def recall(self, path: Path, stamp: Stamp) -> str | None:
        entry, parts = self._memo.get(self._name(path)), self._trusted_parts
        if not isinstance(entry, list) or entry[:parts] != list(stamp[:parts]):
            return None
        return str(entry[-1])

    def find(
        self, paths: Sequence[Path], stamps: Sequence[Stamp], executor: Executor | None
    ) -> list[str]:
        """Return the digest of each file, reading those that are not remembered."""
        digests = [self.recall(*file) or "" for file in zip(paths, stamps, strict=True)]
        unknown = [number for number, digest in enumerate(digests) if not digest]
        shares = [unknown[first::_JOBS] for first in range(min(len(unknown), _JOBS))]
        size, began = sum(stamps[number].size for number in unknown), time.time_ns()
        with ExitStack() as stack:
            submit = (executor or stack.enter_context(ThreadPoolExecutor())).submit
            jobs = [submit(_digest_all, [paths[number] for number in share]) for share in shares]
            stack.callback(lambda: [job.cancel() for job in jobs])
            bar = progress_bar("checking files", size) if size > _WORTH_A_BAR else nullcontext()
            advance = stack.enter_context(bar)
            for share, job in zip(shares, jobs, strict=True):
                for number, digest in zip(share, job.result(), strict=True):
                    digests[number] = digest
                    if _has_settled(stamps[number], began):
                        self.remember(paths[number], stamps[number], digest)
                    if advance:
                        advance(stamps[number].size)
        return digests

    def remember(self, path: Path, stamp: Stamp, digest: str) -> None:
        self._memo[self._name(path)] = [*stamp, digest]

    def save(self) -> None:
        with suppress(OSError):  # it only saves time
            write_whole(self._path, json.dumps(self._memo).encode())

    def _name(self, path: Path) -> str:
        folder, name = os.path.split(path)
        if folder not in self._folders:
            self._folders[folder] = os.path.relpath(Path(folder).resolve(), self._cache.resolve())
        return f"{self._folders[folder]}/{name}"


def _has_settled(stamp: Stamp, now: int) -> bool:
    """A file written within this tick of the disk's clock may change again and keep its times."""
    tick = 2 * 10**9 if stamp.changed % 10**9 == 0 else 10**7
    return not -tick < now - stamp.changed < tick


def digest_file(path: Path) -> str:
    state = xxhash.xxh3_128()
    try:
        with path.open("rb", buffering=0) as file:
            while chunk := file.read(1 << 18):
                state.update(chunk)
    except OSError as error:
        raise StoreError(f"cannot read {str(path)!r}: {error.strerror}") from error
    return state.hexdigest()


def _digest_all(paths: Sequence[Path]) -> list[str]:
    return [digest_file(path) for path in paths]


def write_whole(path: Path, content: bytes) -> None:
    """Write a file so that a reader sees all of it or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
