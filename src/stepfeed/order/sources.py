"""A recipe's sources, opened: their stores, their samples' sizes, and their episodes."""

import inspect
import logging
from concurrent.futures import Executor
from functools import cached_property
from typing import Any

import numpy as np

from stepfeed._types import Ints
from stepfeed.errors import DataError, SettingError
from stepfeed.indexing.cache import default_cache, digest
from stepfeed.indexing.measures import measure
from stepfeed.indexing.opening import open_store
from stepfeed.indexing.pieces import Cutting, Pieces, surveyed
from stepfeed.indexing.settings import IndexSettings
from stepfeed.order.targets import Targets
from stepfeed.recipe.model import Recipe
from stepfeed.stores.protocol import Column, Grows, HasEpisodes, HasLosses, HasOrigins, RowList

BUILT_IN_MEASURES = ("tokens", "targets", "samples")
# What each policy is called once it has been applied.
_APPLIED = {"split": "split", "truncate": "truncated", "skip": "skipped"}


class OpenSource:
    def __init__(
        self, recipe: Recipe, name: str, executor: Executor | None = None, verify: bool = False
    ) -> None:
        self.name = name
        self.spec = spec = recipe.sources[name]
        self.recipe = recipe
        self.cutting = Cutting(recipe.max_length, recipe.oversize)
        self.settings = _index_settings(recipe, name, verify)
        self.store = store = open_store(spec.data, self.settings, executor)
        self.targets = Targets(name, store)
        own = store.sizes
        if spec.sizes is None:
            sizes = _as_column(own)
        else:
            sizes = measure(store, spec.sizes, self.settings, whole=True)
        self.sizes = _WholeSizes(name, sizes)
        self.given_sizes = None if sizes is own else self.sizes
        # Checking a protocol is slow, so each is checked once.
        self._growing = store if isinstance(store, Grows) else None
        self._episodes = store if isinstance(store, HasEpisodes) else None
        self._lossy = store if isinstance(store, HasLosses) else None
        # What is known before the run: nothing, of a window over a store that grows.
        self.pieces: Pieces | None = None
        self.extent = 0
        if spec.window is None or self._growing is None:
            self.extent = self.episode_count()
            self.pieces = self.first_episodes(self.extent)
            self._check_pieces(self.pieces)

    @cached_property
    def fingerprint(self) -> str:
        given: Any = self.store.fingerprint
        return str(given() if callable(given) else given)

    @property
    def longest(self) -> int | None:
        """A bound on the size of its samples, if one is known."""
        if self.pieces is None or self.pieces.survey is None:
            return self.cutting.max_length
        return min(self.pieces.survey.longest, self.cutting.max_length or 2**63)

    def is_finished(self) -> bool:
        return self._growing is None or self._growing.is_finished()

    def episode_count(self) -> int:
        return len(self.store) if self._episodes is None else int(self._episodes.episode_count())

    def episode_rows(self, first: int, stop: int) -> range | RowList:
        if self._episodes is None:
            return range(first, stop)
        return self._episodes.episode_rows(first, stop)

    def episodes_of(self, rows: Ints) -> Ints:
        return rows if self._episodes is None else self._episodes.episodes_of(rows)

    def first_episodes(self, count: int) -> Pieces:
        """Return the pieces of the first `count` episodes, surveyed."""
        if self.pieces is not None and count == self.extent:
            return self.pieces
        rows = self.episode_rows(0, count)
        if self.spec.sizes is not None and not isinstance(self.spec.sizes, str):
            return surveyed(self.sizes, rows, self.cutting)  # no name tells when these change
        key = digest(self.fingerprint, self.spec.sizes)
        return surveyed(self.sizes, rows, self.cutting, self.settings.cache, key)

    def window_pieces(self, first: int, stop: int) -> Pieces:
        """Return the pieces of some episodes, in constant time unless rows are to be cut."""
        rows = self.episode_rows(first, stop)
        if self.cutting.limit is None:
            return Pieces(self.sizes, rows, self.cutting)
        return surveyed(self.sizes, rows, self.cutting)

    def losses(self, pieces: Pieces | None) -> dict[str, int]:
        """Count the rows of `pieces` that were cut or left out, and what the store lacks."""
        counts = dict.fromkeys(_APPLIED.values(), 0)
        if pieces is not None and pieces.survey is not None and pieces.survey.oversize:
            counts[_APPLIED[self.cutting.oversize]] = pieces.survey.oversize
        return counts | ({} if self._lossy is None else self._lossy.losses())

    def origin(self, row: int) -> str | None:
        return self.store.origin(row) if isinstance(self.store, HasOrigins) else None

    def too_long(self, row: int, size: int, setting: str, limit: int) -> DataError:
        """Return the error for a sample that is over a limit."""
        origin = self.origin(row)
        fix = "set oversize to split, truncate or skip"
        if setting != "max_length":
            fix = f"set max_length to {limit:,} or less and oversize to split, truncate or skip"
        return DataError(
            f"source {self.name!r}, row {row}{f' ({origin})' if origin else ''} has {size:,} "
            f"tokens, over {setting} {limit:,}: raise it, or {fix}"
        )

    def check_fit(self, setting: str, limit: int) -> None:
        """Refuse a source that may be drawn, and is known to have a sample over `limit`."""
        if self.pieces is None or self.spec.weight == 0 or (self.longest or 0) <= limit:
            return
        for rows, starts, stops in self.pieces.chunks():
            worst = int((stops - starts).argmax())
            if (size := int(stops[worst] - starts[worst])) > limit:
                raise self.too_long(int(rows[worst]), size, setting, limit)

    def _check_pieces(self, pieces: Pieces) -> None:
        survey, max_length = pieces.survey, self.cutting.max_length
        if survey is None or not len(pieces.rows):
            raise DataError(f"source {self.name!r} has no samples: give it some, or remove it")
        if not survey.pieces:
            raise DataError(
                f"source {self.name!r}: every row is over max_length {max_length:,} and would be "
                "skipped: raise it, or set oversize to split or truncate"
            )
        if not survey.tokens:
            raise DataError(f"source {self.name!r}: every size is 0: check its data and `sizes`")
        if max_length is not None and self.cutting.limit is None and survey.longest > max_length:
            raise self.too_long(survey.longest_row, survey.longest, "max_length", max_length)
        if survey.oversize:
            logging.getLogger("stepfeed").log(
                logging.WARNING if survey.dropped_tokens else logging.INFO,
                f"stepfeed: source {self.name!r}: {survey.oversize:,} of {len(pieces.rows):,} rows "
                f"are over max_length {max_length:,} and are {_APPLIED[self.cutting.oversize]}; "
                f"{survey.dropped_tokens:,} tokens are left out",
            )


def open_sources(
    recipe: Recipe, executor: Executor | None = None, verify: bool = False
) -> list[OpenSource]:
    """Open every source, in the order of their names."""
    if not isinstance(recipe, Recipe):
        raise SettingError(
            f"recipe must be a Recipe, not a {type(recipe).__name__}: use Recipe.load for a file"
        )
    return [OpenSource(recipe, name, executor, verify) for name in sorted(recipe.sources)]


def index(recipe: Recipe, *, executor: Executor | None = None) -> None:
    """Build what is missing of a recipe's index, and check the rest byte for byte.

    A feed builds the index when first used. This does it ahead of time, on any executor.
    """
    open_sources(recipe, executor, verify=True)


def _index_settings(recipe: Recipe, name: str, verify: bool) -> IndexSettings:
    spec, by = recipe.sources[name], recipe.blend.by
    columns = (None if by in BUILT_IN_MEASURES else by, spec.sizes)
    return IndexSettings(
        source=name,
        cache=recipe.cache or default_cache(),
        field=spec.field,
        tokenizer=recipe.tokenizer,
        document=spec.document,
        bad_records=spec.bad_records,
        sizes=spec.sizes,
        columns=tuple(sorted({column for column in columns if isinstance(column, str)})),
        keep_text=callable(by),
        verify=verify,
    )


def _as_column(sizes: Any) -> Any:
    """Return a store's sizes as a column, though a user's may be a list or a method."""
    if callable(sizes):
        sizes = _Called(sizes) if inspect.signature(sizes).parameters else sizes()
    return np.asarray(sizes) if isinstance(sizes, list | tuple | range) else sizes


class _Called:
    def __init__(self, function: Any) -> None:
        self._function = function

    def __getitem__(self, rows: Ints, /) -> Any:
        return self._function(rows)


class _WholeSizes:
    """Sizes as int64, checked as they are read."""

    def __init__(self, name: str, column: Column) -> None:
        self._name = name
        self._column = column

    def __getitem__(self, rows: Ints, /) -> Ints:
        sizes = np.asarray(self._column[rows])
        if sizes.dtype.kind == "i" and sizes.min(initial=0) >= 0:
            return sizes.astype(np.int64, copy=False)
        good = (sizes >= 0) & (sizes < 2**53) & (np.floor(sizes) == sizes)
        if not good.all():
            bad = good.argmin()
            raise DataError(
                f"source {self._name!r}, row {rows[bad]} has size {sizes[bad]}: a size is a whole "
                "number of at least 0. To share out fractions, use Blend(by=...)"
            )
        return sizes.astype(np.int64)
