"""What a source comes to under its filter and its cut, and errors where that is nothing."""

from contextlib import suppress
from typing import NamedTuple

from stepfeed._digest import digest
from stepfeed.errors import DataError, SettingError, StoreError
from stepfeed.sources.concat import concatenated
from stepfeed.sources.kept_rows import KeptRows, RowFilter
from stepfeed.sources.pieces import CACHED_FROM, OversizePolicy, Pieces, surveyed

UNCUT = OversizePolicy(None, "error")
_EPISODES_AT_ONCE = 64


class Left(NamedTuple):
    """What is left of a source after one of its views."""

    rows: int
    tokens: int  # each once, though pieces overlap


class NothingHeldOutError(DataError):
    """A run over the held-out rows has a source with none."""


def pieces_of(row_filter: RowFilter, episodes: int, policy: OversizePolicy) -> Pieces:
    """Return the pieces of the rows that a filter keeps of the first `episodes`, surveyed."""
    columns, dataset = row_filter.columns, row_filter.columns.dataset
    among, key = dataset.episode_rows(0, episodes), None
    if policy.oversize == "concat" and not isinstance(among, range):
        raise SettingError(
            f"source {dataset.name!r} cannot be joined by `oversize: concat`, since its rows are "
            "not numbered one after another: give the source an `oversize` of its own"
        )
    # No name tells when sizes from an array or a function change.
    if len(among) > CACHED_FROM and isinstance(columns.sizes, str | None):
        key = digest(dataset.fingerprint, columns.sizes)
    if key and row_filter.is_set:
        key = row_filter.key and digest(key, row_filter.key)
    rows = row_filter.apply(among, may_cache=True)
    find = concatenated if policy.oversize == "concat" else surveyed
    return find(dataset.sizes, rows, policy, columns.cache, key, row_filter.size_chunks(rows))


def left_after(whole: RowFilter, episodes: int, pieces: Pieces) -> dict[str, Left]:
    """`pieces` are those that `pieces_of` gave."""
    filters = {"data": RowFilter(whole.columns)}
    if whole.where:
        filters["where"] = RowFilter(whole.columns, whole.where)
    if whole.holdout:
        filters["holdout"] = whole
    left = {}
    for stage, row_filter in filters.items():
        uncut = pieces_of(row_filter, episodes, UNCUT)
        assert uncut.survey is not None
        left[stage] = rows, tokens = Left(len(uncut.rows), uncut.survey.tokens)
    if pieces.policy.max_length is not None and pieces.survey is not None:
        skipped = pieces.survey.oversize * (pieces.policy.oversize == "skip")
        left["max_length"] = Left(rows - skipped, tokens - pieces.survey.dropped_tokens)
    return left


def check_kept(row_filter: RowFilter, rows: KeptRows, pieces: int) -> None:
    source = f"source {row_filter.columns.dataset.name!r}"
    if not (passed := len(rows) + rows.left_out.held_out):
        raise _keeps_none(row_filter, len(rows.among), rows.left_out.null_rows)
    if row_filter.takes_held_out and not pieces:
        raise NothingHeldOutError(
            f"{source} has no held-out samples among its {passed:,} rows: raise `holdout`, or "
            "use recipe.held_out(), which leaves such a source out"
        )
    if not len(rows):
        raise DataError(f"{source}: all its {passed:,} rows are held out: lower its `holdout`")


def check_growing(whole: RowFilter, first_episode: int) -> None:
    """Try `where` on a store's newest episodes; in one that is finished, until it holds."""
    dataset, row_filter = whole.columns.dataset, RowFilter(whole.columns, whole.where)
    is_finished, rows, null_rows = dataset.is_finished(), 0, 0
    with suppress(StoreError):  # the older episodes were trimmed
        for stop in range(dataset.episode_count(), first_episode, -_EPISODES_AT_ONCE):
            among = dataset.episode_rows(max(stop - _EPISODES_AT_ONCE, first_episode), stop)
            if len(kept := row_filter.apply(among)) or not is_finished:
                return
            rows, null_rows = rows + len(among), null_rows + row_filter.losses(kept)["null_rows"]
        if rows:
            raise _keeps_none(row_filter, rows, null_rows)


def _keeps_none(row_filter: RowFilter, rows: int, null_rows: int) -> DataError:
    return DataError(
        f"source {row_filter.columns.dataset.name!r}: `where` keeps none of its {rows:,} rows"
        + f" ({null_rows:,} have a null field)" * bool(null_rows)
        + f": check {str(row_filter.where)!r:.200} against the data, or remove the source"
    )
