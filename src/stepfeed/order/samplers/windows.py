"""Drawing from a window of recent episodes, which slides along a source that may still grow."""

import logging
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from threading import Event
from typing import Any, Self

from stepfeed._digest import digest
from stepfeed._random import derive_key
from stepfeed._samples import EPOCH, ROW, START, STOP, Samples
from stepfeed._types import Ints
from stepfeed.errors import DataError, SettingError, WaitTimeoutError, suggest
from stepfeed.order.describe import describe
from stepfeed.order.samplers.base import NotReadyError, Sampler
from stepfeed.order.samplers.journal import Journal
from stepfeed.order.steering import count_at, curve
from stepfeed.recipe.model import Window
from stepfeed.sampling.shuffle import shuffled
from stepfeed.sources.pieces import Pieces
from stepfeed.sources.source import OpenSource

_SETTINGS = ("episodes", "stride", "samples", "start", "min_episodes", "count", "latest")
_LONGEST_POLL = 0.25  # seconds
_NOTICE_EVERY = 30.0

log = logging.getLogger("stepfeed")


@dataclass(eq=False)
class WindowDraw(Sampler):
    """The samples drawn from one window, which are positions [first, stop) of their source."""

    state_key = "at"
    source: OpenSource
    slider: "Slider"
    index: int = -1  # before the first window
    begin: int = 0  # its episodes are [begin, end)
    fresh: int = 0  # and those from here on were in no earlier window
    end: int = 0
    first: int = 0
    stop: int = 0
    is_last: bool = False
    skipped: int = 0  # the episodes so far that `latest` has jumped over

    @classmethod
    def start(cls, source: OpenSource) -> Self:
        assert source.spec.window is not None
        return cls(source, Slider(source, source.spec.window))

    @cached_property
    def pieces(self) -> Pieces:  # type: ignore[override]
        return self.source.window_pieces(self.begin, self.end)

    @cached_property
    def new_rows(self) -> int:
        return len(self.source.dataset.episode_rows(self.fresh, self.end))

    def write(self, position: int, table: Ints) -> None:
        source = self.source
        key = derive_key("window", source.recipe.seed, source.name, self.index)
        pieces = shuffled(key, len(self.pieces), position - self.first, len(table))
        rows, starts, stops = self.pieces.locate(pieces)
        table[:, ROW], table[:, START], table[:, STOP] = rows, starts, stops
        table[:, EPOCH] = self.index
        max_length = source.policy.max_length
        if max_length is not None and source.policy.limit is None:  # new rows have no survey
            longest = stops.argmax()
            if stops[longest] > max_length:
                raise source.too_long(rows[longest], stops[longest], "max_length", max_length)

    def following(self, closed: Event | None) -> "WindowDraw":
        return self.slider.after(self, closed)

    def save(self) -> list[int]:
        bounds = self.index, self.begin, self.fresh, self.end
        skipped = [self.skipped] if self.skipped else []
        return [*bounds, self.first, self.stop, int(self.is_last), *skipped]

    def restore(self, record: dict[str, Any]) -> Self:
        index, begin, fresh, end, first, stop, was_last, *skipped = record[self.state_key]
        edited = record.get("window") != self.settings()["window"]
        is_last = self.slider.is_last(index) if edited else bool(was_last)
        bounds = index, begin, fresh, end, first, stop
        return type(self)(self.source, self.slider, *bounds, is_last, *skipped)

    def settings(self) -> dict[str, Any]:
        described = (describe(getattr(self.slider.window, key)) for key in _SETTINGS)
        return {"window": digest(*described)[:6]}

    def has_known_end(self) -> bool:
        return bool(self.slider.window.count) or self.source.dataset.is_finished()

    def supply(self, position: int, tokens: int, in_tokens: bool) -> float:
        window = self.slider.window
        if in_tokens or not (window.count and window.samples):
            return math.inf
        return max(window.count - 1 - self.index, 0) * window.samples + self.stop - position

    def metrics(self, number: int, position: int, step: Samples) -> dict[str, float]:
        rows = step.rows[(step.sources == number) & (step.epochs == self.index)]
        skipped = {"skipped_episodes": self.skipped} if self.slider.window.latest else {}
        if not len(rows):
            return {**skipped, **self.source.losses(None)}
        return {
            "window": self.index,
            "window_start": self.begin,
            "window_stop": self.end,
            "age": self.end - 1 - float(self.source.dataset.episodes_of(rows).mean()),
            "reuse": WindowView.of(self, position).reuse,
            **skipped,
            **self.source.losses(self.pieces),
        }

    def totals(self, position: int, opened: int, new_rows: int) -> dict[str, Any]:
        return {"windows": opened, "reuse": position / max(new_rows, 1)}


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
        return Samples([draw.source.name], draw.table(0, draw.first, draw.stop - draw.first))


def open_window(sampler: Sampler, position: int) -> WindowView | None:
    """Return the window that a sampler is drawing from, if it has one."""
    if isinstance(sampler, WindowDraw) and sampler.index >= 0:
        return WindowView.of(sampler, position)
    return None


def find_window(samplers: Iterable[Sampler], name: str, index: int) -> WindowView:
    """Return window number `index` of the source that is called `name`."""
    sliders = {each.source.name: each.slider for each in samplers if isinstance(each, WindowDraw)}
    if name not in sliders:
        advice = suggest(name, sliders) if sliders else "give a source a `window`"
        raise SettingError(f"no source with a window is named {name!r}: {advice}")
    return sliders[name].view(index)


class Slider:
    """Finds a source's windows. Given an event, it waits for them until the event is set."""

    def __init__(self, source: OpenSource, window: Window) -> None:
        self._source = source
        self.window = window
        self._reach = curve(
            ("sources", source.name, "window", "episodes"), window.episodes or 2**62
        )
        first_size = window.min_episodes or count_at("episodes", self._reach, 0)
        self._first_end = window.start + first_size
        self._stride = window.stride or first_size
        self._noticed_at = -math.inf
        if source.dataset.is_finished() and source.dataset.episode_count() < self._first_end:
            raise self._too_few()

    def after(self, given: WindowDraw, closed: Event | None) -> WindowDraw:
        """Return the next window that has samples; or the last one, if the source is over."""
        draw = given
        while not draw.is_last:
            least = max(self._first_end, 0 if draw.index < 0 else draw.end + self._stride)
            end = self._end_of(draw.index + 1, least, closed)
            if end is None:
                break
            before, draw = draw, self._draw(draw.index + 1, draw.end, end, draw.stop)
            gap = draw.begin - max(before.end, self.window.start) if self.window.latest else 0
            draw.skipped = before.skipped + max(gap, 0)
            if draw.stop > draw.first:
                return draw
            log.warning(f"stepfeed: source {self._source.name!r}: window {draw.index} is empty")
        if draw.index < 0:
            raise self._too_few()
        if not draw.is_last and (left := self._source.dataset.episode_count() - draw.end) > 0:
            log.info(
                f"stepfeed: source {self._source.name!r} ends after window {draw.index}; its last "
                f"{left:,} episodes are fewer than a stride, and are in no window"
            )
        return replace(given, is_last=True)

    def is_last(self, index: int) -> bool:
        return index + 1 >= (self.window.count or math.inf)

    def view(self, index: int) -> WindowView:
        """Return one window, without going through the others, and without waiting."""
        name, end, previous_end = self._source.name, None, 0
        try:
            if 0 <= index < (self.window.count or math.inf):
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
        window = self.window
        reach = count_at(f"source {self._source.name!r}: episodes", self._reach, end - window.start)
        begin = max(window.start, end - reach)
        pieces = self._source.window_pieces(begin, end)
        stop = first + (len(pieces) and (window.samples or len(pieces)))
        bounds = begin, max(begin, previous_end), end
        return WindowDraw(self._source, self, index, *bounds, first, stop, self.is_last(index))

    def _end_of(self, index: int, least: int, closed: Event | None) -> int | None:
        """Return the episode at which a window ends, or None if the store finished before it."""
        if self.window.journal is None:
            return None if self._wait(index, least, closed) is None else least
        journal = Journal(self.window.journal, self._source.name, self._source.dataset.fingerprint)
        while (end := journal.read(index, least)) is None:
            if (newest := self._wait(index, least, closed)) is None:
                return None
            if closed is None:
                raise NotReadyError  # only the trainer's own request may decide
            journal.propose(index, newest)
        return None if self._wait(index, end, closed) is None else end

    def _wait(self, index: int, needed: int, closed: Event | None) -> int | None:
        """Return the number of episodes once it reaches `needed`, or None if it never will."""
        source, timeout = self._source, self.window.timeout
        began, pause = time.monotonic(), 0.001
        while True:
            finished = (
                source.dataset.is_finished()
            )  # asked first, so that the count after it is final
            if (count := source.dataset.episode_count()) >= needed:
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
        count = self._source.dataset.episode_count()
        return DataError(
            f"source {self._source.name!r} has {count:,} episodes and gets no "
            f"more, but its first window ends at {self._first_end:,}: make that window smaller"
        )
