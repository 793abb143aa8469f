"""Sliding a window along a source, and waiting for the episodes that it needs."""

import logging
import math
import time
from dataclasses import dataclass, field, replace
from functools import cached_property
from threading import Event

from stepfeed._samples import Samples
from stepfeed.errors import DataError, SettingError, StepfeedError, WaitTimeoutError
from stepfeed.order.journal import Journal
from stepfeed.order.samplers import WindowDraw, table_of
from stepfeed.order.steering import count_at, curve
from stepfeed.recipe.model import Window
from stepfeed.sources.source import OpenSource

_LONGEST_POLL = 0.25  # seconds
_NOTICE_EVERY = 30.0

log = logging.getLogger("stepfeed")


class NotReadyError(StepfeedError):
    """The next window cannot be known without waiting, or the wait was called off."""


@dataclass(frozen=True)
class WindowView:
    """Window number `index` of a source: episodes [start, stop)."""

    index: int
    start: int
    stop: int
    left: int = field(compare=False)  # the samples that it has yet to give
    _draw: WindowDraw = field(repr=False, compare=False)

    @classmethod
    def of(cls, draw: WindowDraw, position: int) -> "WindowView":
        return cls(draw.index, draw.begin, draw.end, draw.stop - position, draw)

    @property
    def held(self) -> int:
        """How many samples its episodes hold."""
        return len(self._draw.pieces)

    @property
    def reuse(self) -> float:
        """The samples that it gives, for each that is new in it."""
        return (self._draw.stop - self._draw.first) / max(self._draw.new_rows, 1)

    @cached_property
    def samples(self) -> Samples:
        """All that it gives, in order."""
        draw = self._draw
        return Samples([draw.source.name], table_of(draw, 0, draw.first, draw.stop - draw.first))


class Slider:
    """Finds a source's windows. Given an event, it waits for them until the event is set."""

    def __init__(self, source: OpenSource, window: Window) -> None:
        self._source = source
        self._window = window
        self._reach = curve(
            ("sources", source.name, "window", "episodes"), window.episodes or 2**62
        )
        first_size = window.min_episodes or count_at("episodes", self._reach, 0)
        self._first_end = window.start + first_size
        self._stride = window.stride or first_size
        self._noticed_at = -math.inf
        if source.is_finished() and source.episode_count() < self._first_end:
            raise self._too_few()

    def after(self, given: WindowDraw, closed: Event | None) -> WindowDraw:
        """Return the next window that has samples; or the last one, if the source is over."""
        draw = given
        while not draw.is_last:
            least = max(self._first_end, 0 if draw.index < 0 else draw.end + self._stride)
            end = self._end_of(draw.index + 1, least, closed)
            if end is None:
                break
            draw = self._draw(draw.index + 1, draw.end, end, draw.stop)
            if draw.stop > draw.first:
                return draw
            log.warning(f"stepfeed: source {self._source.name!r}: window {draw.index} is empty")
        if draw.index < 0:
            raise self._too_few()
        if not draw.is_last and (left := self._source.episode_count() - draw.end) > 0:
            log.info(
                f"stepfeed: source {self._source.name!r} ends after window {draw.index}; its last "
                f"{left:,} episodes are fewer than a stride, and are in no window"
            )
        return replace(given, is_last=True)

    def view(self, index: int) -> WindowView:
        """Return one window, without going through the others, and without waiting."""
        name, end, previous_end = self._source.name, None, 0
        try:
            if 0 <= index < (self._window.count or math.inf):
                least = self._first_end + index * self._stride
                end = self._end_of(index, least, None)
                if index and end is not None:
                    previous_end = self._end_of(index - 1, least - self._stride, None) or 0
        except NotReadyError:
            raise SettingError(f"source {name!r} has no window {index} yet: ask later") from None
        if end is None:
            raise SettingError(f"source {name!r} has no window {index}: ask for one that it has")
        return WindowView.of(self._draw(index, previous_end, end, 0), 0)

    def _draw(self, index: int, previous_end: int, end: int, first: int) -> WindowDraw:
        window = self._window
        reach = count_at(f"source {self._source.name!r}: episodes", self._reach, end - window.start)
        begin = max(window.start, end - reach)
        pieces = self._source.window_pieces(begin, end)
        stop = first + (len(pieces) and (window.samples or len(pieces)))
        is_last = index + 1 >= (window.count or math.inf)
        return WindowDraw(
            self._source, index, begin, max(begin, previous_end), end, first, stop, is_last
        )

    def _end_of(self, index: int, least: int, closed: Event | None) -> int | None:
        """Return the episode at which a window ends, or None if the store finished before it."""
        if self._window.journal is None:
            return None if self._wait(index, least, closed) is None else least
        journal = Journal(self._window.journal, self._source.name, self._source.fingerprint)
        while (end := journal.read(index, least)) is None:
            if (newest := self._wait(index, least, closed)) is None:
                return None
            if closed is None:
                raise NotReadyError  # only the trainer's own request may decide
            journal.propose(index, newest)
        return None if self._wait(index, end, closed) is None else end

    def _wait(self, index: int, needed: int, closed: Event | None) -> int | None:
        """Return the number of episodes once it reaches `needed`, or None if it never will."""
        source, timeout = self._source, self._window.timeout
        began, pause = time.monotonic(), 0.001
        while True:
            finished = source.is_finished()  # asked first, so that the count after it is final
            if (count := source.episode_count()) >= needed:
                return count
            if finished:
                return None
            if closed is None:
                raise NotReadyError
            need = f"window {index} of source {source.name!r} needs {needed:,} episodes"
            now = time.monotonic()
            if timeout is not None and now - began >= timeout:
                raise WaitTimeoutError(
                    f"{need}, and there are {count:,} after waiting {timeout:g} s: check that the "
                    "writers are running, raise `timeout`, or finish the store"
                )
            if now - self._noticed_at >= _NOTICE_EVERY:
                self._noticed_at = now
                log.warning(f"stepfeed: waiting: {need}, and there are {count:,}")
            if closed.wait(pause):
                raise NotReadyError(f"the feed was closed while {need}")
            pause = min(1.5 * pause, _LONGEST_POLL)

    def _too_few(self) -> DataError:
        return DataError(
            f"source {self._source.name!r} has {self._source.episode_count():,} episodes and gets "
            f"no more, but its first window ends at {self._first_end:,}: make that window smaller"
        )
