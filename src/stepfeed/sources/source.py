"""A recipe's sources, opened: their stores, their samples' sizes, and their episodes."""

import logging
from concurrent.futures import Executor
from functools import cached_property
from typing import Any

from stepfeed._digest import digest
from stepfeed._types import Ints
from stepfeed.errors import DataError, SettingError
from stepfeed.formats.opening import open_store
from stepfeed.indexing.cache import default_cache
from stepfeed.indexing.settings import BUILT_IN_MEASURES, IndexSettings
from stepfeed.recipe.model import Recipe
from stepfeed.sources.dataset import Dataset
from stepfeed.sources.pieces import OversizePolicy, Pieces, surveyed
from stepfeed.sources.sizes import Sizes
from stepfeed.sources.targets import Targets
from stepfeed.stores.checked import describe_row
from stepfeed.stores.protocol import Grows, HasEpisodes, HasLosses, HasOrigins, RowList

# What each policy is called once it has been applied.
_APPLIED = {"split": "split", "truncate": "truncated", "skip": "skipped"}


class OpenSource:
    def __init__(
        self, recipe: Recipe, name: str, executor: Executor | None = None, verify: bool = False
    ) -> None:
        self.name = name
        self.spec = spec = recipe.sources[name]
        self.recipe = recipe
        self.policy = OversizePolicy(recipe.max_length, recipe.oversize)
        self.settings = _index_settings(recipe, name, verify)
        self.store = store = open_store(spec.data, self.settings, executor)
        self.sizes = Sizes(store, self.settings)
        self.dataset = Dataset(store, self.sizes.are_the_stores)
        self.targets = Targets(name, store, self.sizes)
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
        self._last_window: tuple[int, int, Pieces] | None = None

    @cached_property
    def fingerprint(self) -> str:
        given: Any = self.store.fingerprint
        return str(given() if callable(given) else given)

    @property
    def longest(self) -> int | None:
        """A bound on the size of its samples, if one is known."""
        if self.pieces is None or self.pieces.survey is None:
            return self.policy.max_length
        return min(self.pieces.survey.longest, self.policy.max_length or 2**63)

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
            return surveyed(self.sizes, rows, self.policy)  # no name tells when these change
        key = digest(self.fingerprint, self.spec.sizes)
        return surveyed(self.sizes, rows, self.policy, self.settings.cache, key)

    def window_pieces(self, first: int, stop: int) -> Pieces:
        """Return the pieces of some episodes, in constant time unless rows are to be cut."""
        if self._last_window is None or self._last_window[:2] != (first, stop):
            find = Pieces if self.policy.limit is None else surveyed
            pieces = find(self.sizes, self.episode_rows(first, stop), self.policy)
            self._last_window = first, stop, pieces
        return self._last_window[2]

    def losses(self, pieces: Pieces | None) -> dict[str, int]:
        """Count the rows of `pieces` that were cut or left out, and what the store lacks."""
        counts = dict.fromkeys(_APPLIED.values(), 0)
        if pieces is not None and pieces.survey is not None and pieces.survey.oversize:
            counts[_APPLIED[self.policy.oversize]] = pieces.survey.oversize
        return counts | ({} if self._lossy is None else self._lossy.losses())

    def origin(self, row: int) -> str | None:
        return self.store.origin(row) if isinstance(self.store, HasOrigins) else None

    def too_long(self, row: int, size: int, setting: str, limit: int) -> DataError:
        """Return the error for a sample that is over a limit."""
        fix = "set oversize to split, truncate or skip"
        if setting != "max_length":
            fix = f"set max_length to {limit:,} or less and oversize to split, truncate or skip"
        return DataError(
            f"{describe_row(self.store, self.name, row)} has {size:,} tokens, over {setting} "
            f"{limit:,}: raise it, or {fix}"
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
        survey, max_length = pieces.survey, self.policy.max_length
        if survey is None or not len(pieces.rows):
            raise DataError(f"source {self.name!r} has no samples: give it some, or remove it")
        if not survey.pieces:
            raise DataError(
                f"source {self.name!r}: every row is over max_length {max_length:,} and would be "
                "skipped: raise it, or set oversize to split or truncate"
            )
        if not survey.tokens:
            raise DataError(f"source {self.name!r}: every size is 0: check its data and `sizes`")
        if max_length is not None and self.policy.limit is None and survey.longest > max_length:
            raise self.too_long(survey.longest_row, survey.longest, "max_length", max_length)
        if survey.oversize:
            logging.getLogger("stepfeed").log(
                logging.WARNING if survey.dropped_tokens else logging.INFO,
                f"stepfeed: source {self.name!r}: {survey.oversize:,} of {len(pieces.rows):,} rows "
                f"are over max_length {max_length:,} and are {_APPLIED[self.policy.oversize]}; "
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
