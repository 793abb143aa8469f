"""What is asked of users' own stores and records, and what is refused before the first step."""

from pathlib import Path

import numpy as np
import pytest
from corpora import jsonl, write
from data.containers import recipe_of
from numpy import genfromtxt

import stepfeed as sf
from stepfeed.errors import DataError
from stepfeed.sources.function_digest import function_digest

PLAIN, MASKED = {"input_ids": [1, 2, 3, 4]}, {"input_ids": [1, 2, 3, 4], "labels": [-100] * 3 + [4]}
MOLECULES = [{"atoms": n, "positions": [[0.5] * 3] * n, "energy": -1.5} for n in (3, 9)]
CHATS = [{"prompt": "Is the tide in?", "completion": "Yes."}]


class Rows:
    fingerprint = "rows"

    def __init__(self, rows, sizes):
        self.rows, self.sizes = rows, sizes

    def __len__(self):
        return len(self.rows)

    def read(self, rows):
        return [self.rows[row] for row in rows]


def test_attributes_with_the_names_of_optional_methods_are_not_called():
    store = Rows([[1, 2, 3]], [3])
    store.targets, store.column, store.origin, store.losses = [7], "text", "Oban", [0.5]
    store.is_finished = store.copy_tokens = True
    [step] = sf.Feed(recipe_of(store))
    assert (step.targets, step.metrics["epochs/s"]) == (2, 1)


@pytest.mark.parametrize("grows", [False, True])
@pytest.mark.parametrize("rows", [[MASKED, PLAIN], [PLAIN, MASKED]])
def test_ranks_agree_on_targets_when_only_some_rows_have_labels(rows, grows):
    store = Rows(rows, [4, 4])
    if grows:
        store.is_finished = lambda: True
    feeds = [sf.Feed(recipe_of(store), dp_rank=rank, dp_size=2) for rank in range(2)]
    if grows or rows[0] is MASKED:
        assert [next(iter(feed)).targets for feed in feeds] == [4, 4]
    else:
        with pytest.raises(DataError, match="row 1 has labels or a mask and row 0 has not"):
            [next(iter(feed)) for feed in feeds]


def test_sizes_may_name_a_property_or_a_slot():
    class Graph:
        __slots__ = ("meta",)

        def __init__(self):
            self.meta = {"edges": 3}

        @property
        def num_nodes(self):
            return 7

    for name, size in (("num_nodes", 7), ("meta.edges", 3)):
        [step] = sf.Feed(recipe_of([Graph(), Graph()], sizes=name), collate=list)
        assert step.tokens == 2 * size


def test_a_size_function_that_reads_a_file_is_not_cached(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write(tmp_path / "a.jsonl", jsonl([{"n": 8}, {"n": 16}]))
    for factor in (1, 2):
        Path("k.txt").write_text(str(factor))
        recipe = recipe_of(path, sizes=lambda row: int(row["n"] * np.genfromtxt("k.txt")))
        assert next(iter(sf.Feed(recipe, collate=list))).tokens == 24 * factor


@pytest.mark.parametrize(
    "function",
    [
        lambda row: genfromtxt("k.txt"),
        lambda row: np.fromregex("k.txt", "(.)", "i8"),
        lambda row: np.lib.format.open_memmap(row),
        lambda row, library=np: library.genfromtxt("k.txt"),
        lambda row: [len(line) for line in open(row)],  # noqa: PTH123, SIM115
        lambda row: getattr(np, row)("k.txt"),
        lambda row: row["path"].stat().st_size,
        lambda row: int(input()),
    ],
)
def test_no_function_that_reaches_outside_has_a_lasting_name(function):
    assert function_digest(function) is None


@pytest.mark.parametrize("oversize", ["truncate", "split"])
def test_records_that_cannot_be_cut_are_refused_before_the_first_step(tmp_path, oversize):
    records = [{"atoms": 2}] * 9 + [{"atoms": 9}]
    recipe = {"max_length": 4, "oversize": oversize, "samples_per_step": 1}
    own = Rows(records, [2] * 9 + [9])
    for data in (records, write(tmp_path / "a.jsonl", jsonl(records)), own):
        with pytest.raises(DataError, match=r"row 9.* cannot be cut.*set oversize to skip"):
            next(iter(sf.Feed(recipe_of(data, recipe, sizes=None if data is own else "atoms"))))


@pytest.mark.parametrize(
    ("data", "sizes", "is_plain"),
    [
        (MOLECULES, "atoms", False),
        (CHATS, None, False),
        ([{"input_ids": [1] * size, "labels": 1} for size in (3, 9)], None, False),
        (["abc", "High tide."], None, True),
    ],
)
def test_split_is_advised_only_for_plain_text_and_warned_of_otherwise(
    data, sizes, is_plain, caplog
):
    recipe = recipe_of(data, {"tokenizer": "bytes", "max_length": 4}, sizes=sizes)
    with pytest.raises(DataError, match="over max_length") as error:
        sf.Feed(recipe)
    advice = [str(error.value), *sf.forecast(recipe.replace(oversize="truncate")).warnings]
    assert len(advice) > 1
    assert all(("split" in text) == is_plain for text in advice)
    warnings = sf.forecast(recipe.replace(oversize="split")).warnings
    for text in (" ".join(warnings), caplog.text):
        assert ("an answer may lose its question" in text) != is_plain
