"""Which sources have held-out rows. Those of a followed folder go by its journal's numbers."""

from collections.abc import Collection
from itertools import product

import numpy as np

from stepfeed.errors import KeyedError
from stepfeed.recipe.model import Recipe, Source, Window
from stepfeed.recipe.tree import leaves
from stepfeed.sources.pieces import rows_at
from stepfeed.sources.source import OpenSource
from stepfeed.sources.surveys import NothingHeldOutError

_OWN_FOLDER = "have the actors write some games to a folder of their own, and validate on that"


def passes_over(recipe: Recipe, held: Recipe, names: Collection[str]) -> dict[str, Source]:
    """Return those of `names` that have held-out rows, as `held` is to read them."""
    sources = leaves(held)
    if followed := [name for name in names if sources[name].window]:
        _refuse_shared_files(recipe, followed)
    passes = {name: _one_pass(held, name) for name in followed}
    passes |= {name: sources[name] for name in names if name not in passes and _has_any(held, name)}
    return {name: source for name, source in passes.items() if source is not None}


def _has_any(recipe: Recipe, name: str) -> bool:
    try:
        OpenSource(recipe, name, leaves(recipe)[name])
    except NothingHeldOutError:
        return False
    return True


def _one_pass(recipe: Recipe, name: str) -> Source | None:
    """Return a source with one window over the episodes that remain, unless none is held out."""
    source = OpenSource(recipe, name, leaves(recipe)[name])
    folder = source.dataset
    remain = np.array(folder.remaining_episodes(), bool)
    if not remain.any():
        raise KeyedError(
            ("holdout",),
            f"of source {name!r} goes by the journal {source.settings.journal}, which has no games "
            f"that are still there: call held_out() once the run has taken some, or {_OWN_FOLDER}",
        )
    start, stop = int(remain.argmax()), len(remain)
    lost = (folder.episode_rows(at, at + 1) for at in range(start, stop) if not remain[at])
    exclude = set(source.spec.exclude).union(
        *(rows_at(r, np.arange(len(r))).tolist() for r in lost)
    )
    if not len(source.window_pieces(start, stop)):
        return None
    journal = source.settings.journal
    window = Window(start=start, episodes=stop - start, count=1, journal=journal)
    return source.spec.replace(window=window, exclude=sorted(exclude) or None)


def _refuse_shared_files(recipe: Recipe, names: Collection[str]) -> None:
    """Another source numbers the same rows its own way, and so trains on the held-out ones."""
    files = {
        name: {path.resolve() for path in OpenSource(recipe, name, spec).dataset.needed_files(0)}
        for name, spec in leaves(recipe).items()
    }
    for name, other in product(sorted(names), files):
        if name != other and not files[name].isdisjoint(files[other]):
            raise KeyedError(
                ("holdout",),
                f"cannot keep the rows of source {name!r} out of source {other!r}, which numbers "
                f"the same files its own way: {_OWN_FOLDER}",
            )
