"""One bounded pool of file mappings for the whole process, evicted first in, first out.

Rows are read at random, so evicting the least recently used would hit no more often, and would
cost work on every hit.
"""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from stepfeed.storage.mapping import mappings_made, system_limit

Value = TypeVar("Value")

capacity = system_limit() // 2  # the rest is for libraries, threads and reads that are under way

_lock = threading.RLock()
_queue: deque[tuple[weakref.ref["MappingCache[Any]"], Any]] = deque()  # an item for each mapping
_readers: dict[int, list[Any]] = {}  # for each `deferred_unmapping`, what was evicted during it


class MappingCache(Generic[Value]):
    """`cache[key]` is `load(key)`, kept until the pool needs the room or the cache is gone.

    A value counts for as many mappings as `load` made with `map_file`. One that made none is
    never evicted. An evicted value is unmapped once nothing refers to it. A copy starts empty.
    """

    def __init__(self, load: Callable[[Any], Value]) -> None:
        self._load = load
        self._values: dict[Any, Value] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._load,)

    def __getitem__(self, key: Any) -> Value:
        if (value := self._values.get(key)) is not None:
            return value
        before = mappings_made()
        value = self._load(key)
        with _lock:
            if key in self._values:  # another thread was quicker
                return self._values[key]
            _queue.extend([(weakref.ref(self), key)] * (mappings_made() - before))
            self._insert(key, value)
            while len(_queue) > capacity:
                owner, oldest = _queue.popleft()
                if (cache := owner()) is not None and oldest in cache._values:
                    cache._evict(oldest)
        return value

    def keep_only(self, keys: Container[Any]) -> None:
        """Let go of the others now, as files that were deleted hold their space while mapped."""
        with _lock:
            for key in [key for key in self._values if key not in keys]:
                self._evict(key)

    def _insert(self, key: Any, value: Value) -> None:
        self._values[key] = value

    def _evict(self, key: Any) -> None:
        for evicted in list(_readers.values()):
            evicted.append(self._values[key])
        del self._values[key]


@contextmanager
def deferred_unmapping() -> Iterator[None]:
    """Keep whatever is evicted meanwhile mapped, for code that holds only its address."""
    evicted: list[Any] = []
    try:
        _readers[id(evicted)] = evicted
        yield
    finally:
        _readers.pop(id(evicted), None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
    os.register_at_fork(after_in_child=_readers.clear)  # their threads do not exist in the child
