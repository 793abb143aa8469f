"""A recipe's source, opened: its dataset, and the pieces that its rows are cut into."""

import logging
from collections.abc import Iterator
from concurrent.futures import Executor
from functools import cached_property

import numpy as np

from stepfeed._settings import BUILT_IN_MEASURES, ReadSettings
from stepfeed._types import Ints
from stepfeed.errors import DataError, SettingError
from stepfeed.formats.opening import open_data
from stepfeed.indexing.cache import default_cache
from stepfeed.recipe.cutting import separates_documents, setting, view_settings
from stepfeed.recipe.extras import given_per_row
from stepfeed.recipe.model import Recipe, Source
from stepfeed.recipe.tree import leaves
from stepfeed.recipe.where import parse
from stepfeed.sources import view_warnings
from stepfeed.sources.closing import closed_when_cut
from stepfeed.sources.concat import Concatenation
from stepfeed.sources.contents import Contents, refuse_concat
from stepfeed.sources.documents import Documents
from stepfeed.sources.exclusion import Exclusion
from stepfeed.sources.extras import RowExtras
from stepfeed.sources.kept_rows import Columns, KeptRows, RowFilter
from stepfeed.sources.numbers import How, numbers_of
from stepfeed.sources.pieces import OversizePolicy, Pieces, surveyed
from stepfeed.sources.surveys import (
    UNCUT,
    Left,
    NothingHeldOutError,
    check_growing,
    check_kept,
    left_after,
    pieces_of,
)
from stepfeed.sources.trained import Trained, count_trained, few_targets
from stepfeed.sources.type_maps import check_type_maps
from stepfeed.sources.views import VIEWS, sizes_name
from stepfeed.stores.protocol import Column
from stepfeed.tokenization.warnings import of_losses

_READ_AS_GIVEN = ("field", "sizes", "format", "split", "dtype", "eos", "document", "bad_records")
# What each policy is called once it has been applied.
_APPLIED = {"split": "split", "truncate": "truncated", "skip": "skipped"}


class OpenSource:
    def __init__(
        self,
        recipe: Recipe,
        name: str,
        spec: Source,
        executor: Executor | None = None,
        verify: bool = False,
    ) -> None:
        self.name = name
        self.spec = spec
        self.recipe = recipe
        self.policy = OversizePolicy(
            *(setting(recipe, spec, k) for k in ("max_length", "oversize"))
        )
        self.view_settings = view_settings(recipe, spec)
        self.settings = settings = _read_settings(recipe, name, spec, executor, verify)
        refuse_concat(settings, self.policy.oversize)
        dataset = open_data(spec.data, settings)
        for view in VIEWS:
            dataset = view(dataset, spec, settings)
        self.dataset = dataset
        self.sizes = dataset.sizes
        self.contents = Contents(dataset, settings.keep)
        self.targets = self.contents.targets
        self.extras = RowExtras(dataset, spec, settings.cache)
        self.documents: Documents | None = None  # under concat
        self._filter = RowFilter(
            Columns(dataset, sizes_name(spec), settings.cache),
            where=None if spec.where is None else parse(spec.where),
            holdout=setting(recipe, spec, "holdout"),
            takes_held_out=recipe.part == "held_out",
        )
        # What is known before the run: nothing, of a window over a store that grows.
        self.pieces: Pieces | None = None
        self.extent = 0
        self.warnings: list[str] = []
        self._has_checked_cuts = False
        if spec.window is None or not dataset.grows:
            self.extent = dataset.episode_count()
            self.pieces = self.first_episodes(self.extent)
            if isinstance(self.pieces, Concatenation):
                separate = separates_documents(recipe, spec)
                self.documents = Documents(dataset, self.contents, self.pieces, separate)
                self.dataset, self.targets = self.documents.view(), self.documents.targets
            self._check_pieces(self.pieces)
            if dataset.closing and self.losses(self.pieces)["truncated"]:
                self.dataset = closed_when_cut(dataset)
            for warning in of_losses(dataset.losses(), len(dataset)):
                self._warn(warning)
            self._check_targets(self.pieces)
        elif spec.where is not None:
            check_growing(self._filter, spec.window.start)
        for warning in self._of_views():
            self._warn(warning)
        self.exclusion = Exclusion(spec.exclude, dataset, self.pieces) if spec.exclude else None
        self._last_window: tuple[int, int, Pieces] | None = None

    @property
    def longest(self) -> int | None:
        """A bound on the size of its samples, if one is known."""
        if self.pieces is None or self.pieces.survey is None:
            return self.policy.max_length
        return min(self.pieces.survey.longest, self.policy.max_length or 2**63)

    @cached_property
    def trained(self) -> Trained | None:
        if self.spec.targets is not None:  # they need not be tokens
            return None
        if self.pieces is None or self.documents is None:
            return count_trained(self.dataset, self.contents, self.pieces)
        rows = Pieces(self.sizes, self.pieces.rows, UNCUT)
        return count_trained(self.documents.dataset, self.contents, rows)

    @cached_property
    def left_after(self) -> dict[str, Left]:
        """What there is in "data", and after each of "where", "holdout" and "max_length" in turn.

        A key that is not set is absent. It is empty for a window over a store that grows.
        """
        return {} if self.pieces is None else left_after(self._filter, self.extent, self.pieces)

    def spans_of(self, row: int, start: int, stop: int) -> list[tuple[int, int, int]]:
        """Return the row, start and stop of each document in a sample. Only concat has several."""
        if self.documents is None:
            return [(row, start, stop)]
        spans = self.documents.spans(np.array([row]), np.array([start]), np.array([stop]))
        return list(zip(*(column.tolist() for column in spans[1:4]), strict=True))

    def samples_with(self, row: int) -> tuple[Ints, Ints, Ints]:
        """Under concat, return the rows, starts and stops of the samples with a row's tokens."""
        assert isinstance(self.pieces, Concatenation)
        numbers = self.pieces.holding(row)
        return self.pieces.locate(np.arange(numbers.start, numbers.stop))

    def filtered_by(self, row: int) -> str | None:
        """Return "where" or "holdout", if that key leaves out a row that exists."""
        alone, columns = range(row, row + 1), self._filter.columns
        if not len(RowFilter(columns, self._filter.where).apply(alone)):
            return "where"
        return None if len(self._filter.apply(alone)) else "holdout"

    def numbers(self, how: How) -> Column:
        """Return a number for each row, from a field or a function of its sample."""
        is_sizes = how is self.spec.sizes and self.spec.size_unit is None
        return self.sizes if is_sizes else numbers_of(self.dataset, how, self.settings.cache)

    def first_episodes(self, count: int) -> Pieces:
        """Return the pieces of the first `count` episodes, surveyed."""
        if self.pieces is not None and count == self.extent:
            return self.pieces
        return pieces_of(self._filter, count, self.policy)

    def window_pieces(self, first: int, stop: int) -> Pieces:
        """Return the pieces of some episodes, in constant time unless rows are cut or left out."""
        if self._last_window is None or self._last_window[:2] != (first, stop):
            find = Pieces if self.policy.limit is None else surveyed
            rows = self._filter.apply(self.dataset.episode_rows(first, stop))
            pieces = find(self.sizes, rows, self.policy)
            self._last_window = first, stop, pieces
        return self._last_window[2]

    def losses(self, pieces: Pieces | None) -> dict[str, int]:
        """Count the rows of `pieces` that were cut or left out, and what the store lacks."""
        counts = dict.fromkeys(_APPLIED.values(), 0)
        if self.spec.exclude:
            counts["excluded"] = len(self.spec.exclude)
        if pieces is not None and pieces.survey is not None and pieces.survey.oversize:
            counts[_APPLIED[self.policy.oversize]] = pieces.survey.oversize
        return (
            counts
            | self._filter.losses(None if pieces is None else pieces.rows)
            | self.dataset.losses()
        )

    def splits_well(self, row: int) -> bool:
        """Return whether a row is plain tokens, of which any piece can be learned alone."""
        sizes = self.sizes[rows := np.array([row])]
        is_plain = self.contents.targets(rows, 0 * sizes, sizes)[0] == sizes[0] - 1
        return bool(is_plain) and not self.contents.twofold

    def check_cuts(self) -> None:
        """Refuse `oversize` on rows that cannot be cut, and warn where pieces will mislead."""
        survey, limit = self.pieces and self.pieces.survey, self.policy.limit
        if survey and self.documents is not None:
            # A store that counts the targets of plain tokens is taken at its word, and not read.
            is_vouched = self.dataset.head is None and self.dataset.count_targets
            if self.dataset.fields or not (is_vouched and self.splits_well(survey.longest_row)):
                self.documents.check(survey.longest_row, self.settings.keep)
        if not (survey and survey.oversize and limit) or self.policy.oversize == "skip":
            return
        self.contents.check_cut(survey.longest_row, self.policy.oversize, limit)
        if self._has_checked_cuts or self.splits_well(row := survey.longest_row):
            return
        if self.dataset.fields is None:
            self.contents.piece(
                self.dataset.read(np.array([row]))[0], row, survey.longest, 0, limit
            )
        if self.policy.oversize == "split":
            self._has_checked_cuts = True
            self._warn(
                "is split, but is not plain text: each piece of a record keeps its whole label, "
                "and an answer may lose its question. Raise max_length, or set oversize to skip"
            )

    def too_long(self, row: int, size: int, setting: str, limit: int) -> DataError:
        """Return the error for a sample that is over a limit."""
        if self.documents is not None:
            return DataError(
                f"source {self.name!r} has samples of {size:,} tokens, over {setting} {limit:,}: "
                f"raise it, or set max_length to {limit:,} or less"
            )
        policies = "split, truncate, skip or concat" if self.splits_well(row) else "skip"
        fix = f"set oversize to {policies}"
        if setting != "max_length":
            fix = f"set max_length to {limit:,} or less and {fix.removeprefix('set ')}"
        return DataError(
            f"{self.dataset.describe(row)} has {size:,} tokens, over {setting} "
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

    def check_packing(self, packed: bool) -> None:
        if self.documents and self.documents.separate and self.spec.weight != 0 and not packed:
            raise SettingError(
                f"source {self.name!r} has `separate_documents`, which a padded layout cannot "
                "keep apart: use Layout(max_tokens, packed=True)"
            )

    def _warn(self, warning: str) -> None:
        self.warnings.append(f"source {self.name!r} {warning}")
        logging.getLogger("stepfeed").warning(f"stepfeed: {self.warnings[-1]}")

    def _check_targets(self, pieces: Pieces) -> None:
        dataset = self.dataset
        is_countable = dataset.fields and (dataset.count_targets or dataset.row_targets is not None)
        # Plain text has no labels to check, and a large corpus must start at once.
        if is_countable and pieces.survey and not self.splits_well(pieces.survey.longest_row):
            for warning in few_targets(self.trained, self.policy.oversize) if self.trained else ():
                self._warn(warning)

    def _of_views(self) -> Iterator[str]:
        pieces, documents = self.pieces, self.documents
        if pieces is None or pieces.survey is None or self.recipe.part != "train":
            return
        yield from view_warnings.of_holdout(self.dataset, pieces, self._filter.holdout)
        if documents is not None:
            is_known = documents.dataset.knows_targets  # or it would take a read
            is_plain = not is_known or self.splits_well(pieces.survey.longest_row)
            yield from view_warnings.of_concat(documents, is_plain)

    def _check_pieces(self, pieces: Pieces) -> None:
        survey, max_length = pieces.survey, self.policy.max_length
        if isinstance(kept := pieces.rows, KeptRows) and len(kept.among):
            check_kept(self._filter, kept, len(pieces))
            if nulls := kept.left_out.null_rows:
                self._warn(
                    f"loses {nulls:,} of its {len(kept.among):,} rows to `where`, with a field "
                    "that is null or missing"
                )
        if survey is None or not len(pieces.rows):
            raise DataError(f"source {self.name!r} has no samples: give it some, or remove it")
        if not survey.pieces:
            other_fix = ", or set oversize to split or truncate" * self.splits_well(
                survey.longest_row
            )
            raise DataError(
                f"source {self.name!r}: every row is over max_length {max_length:,} and would be "
                f"skipped: raise it{other_fix}"
            )
        if not survey.tokens:
            raise DataError(f"source {self.name!r}: every size is 0: check its data and `sizes`")
        if max_length is not None and self.policy.limit is None and survey.longest > max_length:
            raise self.too_long(survey.longest_row, survey.longest, "max_length", max_length)
        if self.dataset.knows_targets:  # otherwise it takes a read, which a forecast must not make
            self.check_cuts()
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
    sources = [OpenSource(recipe, *leaf, executor, verify) for leaf in leaves(recipe).items()]
    check_type_maps(source.dataset for source in sources)
    return sources


def has_held_out(recipe: Recipe, name: str) -> bool:
    """Open one source of a recipe over held-out rows, and return whether it has any."""
    try:
        OpenSource(recipe, name, leaves(recipe)[name])
    except NothingHeldOutError:
        return False
    return True


def index(recipe: Recipe, *, executor: Executor | None = None) -> None:
    """Build what is missing of a recipe's index, and check the rest byte for byte.

    A feed builds the index when first used. This does it ahead of time, on any executor.
    """
    open_sources(recipe, executor, verify=True)


def _read_settings(
    recipe: Recipe, name: str, spec: Source, executor: Executor | None, verify: bool
) -> ReadSettings:
    by = recipe.blend.by
    columns = (None if by in BUILT_IN_MEASURES else by, spec.sizes)
    in_where = () if spec.where is None else parse(spec.where).leaves()
    return ReadSettings(
        source=name,
        cache=(recipe.cache or default_cache()).expanduser().absolute(),
        tokenizer=recipe.tokenizer,
        chat_template=recipe.chat_template,
        type_map=recipe.type_map,
        is_field_given="field" in spec.model_fields_set,
        keep=dict.fromkeys(spec.keep) if isinstance(spec.keep, tuple) else spec.keep,
        columns=tuple(sorted({column for column in columns if isinstance(column, str)})),
        filter_fields=tuple(leaf.value for leaf in in_where if leaf.op == "field")
        + tuple(how for how in given_per_row(spec) if isinstance(how, str)),
        keep_text=any(map(callable, (by, *given_per_row(spec)))),
        episode=spec.episode,
        journal=spec.window.journal if spec.window else None,
        verify=verify,
        executor=executor,
        **{key: getattr(spec, key) for key in _READ_AS_GIVEN},
    )
