"""Plain versions of the views' rules, and short ways to run a source."""

import numpy as np

import stepfeed as sf
from stepfeed._random import derive_key, random_word


def held_rows(count, fraction):
    """Each row's fraction is built digit by digit, as sources/holdout.py describes it."""
    rows = np.arange(count, dtype=np.uint64)
    words = random_word(
        np.uint64(derive_key("holdout")), rows[:, None] // 64 * 64 + np.arange(64, dtype=np.uint64)
    )
    digits = (words >> (rows[:, None] % 64)) & 1
    fractions = [int("".join(map(str, row)), 2) for row in digits.tolist()]
    return [row for row in range(count) if fractions[row] < int(fraction * 2**64)]


def recipe_of(data, recipe=(), **keys):
    usual = {"samples_per_step": 7, "shuffle": False}
    return sf.Recipe(sources={"s": sf.Source(data, **keys)}, **usual | dict(recipe))


def samples_of(recipe):
    feed = sf.Feed(recipe, sf.Layout(4096, packed=True), collate=len)
    return [sample for step in feed for sample in step.samples]


def rows_of(recipe):
    return [sample.row for sample in samples_of(recipe)]


def numbered(sizes):
    """Return documents in which no token occurs twice."""
    return [part.tolist() for part in np.split(np.arange(1, sum(sizes) + 1), np.cumsum(sizes)[:-1])]
