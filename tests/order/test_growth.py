"""A corpus to which files are appended between two starts."""

import json
import shutil
from collections import Counter
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from feeds import through_json
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from reading.reading_kit import write_megatron, write_tar
from views.view_kit import held_rows

import stepfeed as sf
from stepfeed.order import state
from stepfeed.order.order import Order
from stepfeed.report.lookup import describe_step

EOS = 0
STORED = Path(__file__).parents[1] / "stored"


def write_jsonl(path, documents):
    lines = (json.dumps({"input_ids": each}) + "\n" for each in documents)
    path.with_suffix(".jsonl").write_text("".join(lines))


def write_raw(path, documents):
    np.array([token for each in documents for token in each], np.uint16).tofile(f"{path}.bin")


def write_shard(path, documents):
    samples = [(f"{each[0]}.json", json.dumps(each).encode()) for each in documents]
    write_tar(path.with_suffix(".tar"), samples)


KINDS = {
    "jsonl": (write_jsonl, {}),
    "raw": (write_raw, {"dtype": "uint16", "eos": EOS}),
    "megatron": (write_megatron, {}),
    "tar": (write_shard, {}),
    "tokenized tar": (write_shard, {"field": "json"}),
}


class Corpus:
    """No token but EOS occurs twice in it."""

    def __init__(self, folder, kind="raw"):
        self.folder, (self._write, self._keys) = Path(folder, "data"), KINDS[kind]
        self.folder.mkdir()
        self.documents, self._tokens, self._files = [], count(1), count(10)

    def append(self, sizes, name=None):
        added = [[*islice(self._tokens, size - 1), EOS] for size in sizes]
        self._write(self.folder / (name or f"part{next(self._files)}"), added)
        self.documents += added

    def recipe(self, recipe=(), **keys):
        source = sf.Source(self.folder, **self._keys | keys)
        usual = {"samples_per_step": 3, "cache": self.folder.parent / "cache"}
        return sf.Recipe(sources={"s": source}, **usual | dict(recipe))


def resumed(recipe, saved, **options):
    feed = sf.Feed(recipe, sf.Layout(4096, packed=True), **options)
    if saved is not None:
        feed.load_state_dict(through_json(saved))
    return feed


def samples_of(steps):
    return [sample for step in steps for sample in step.samples]


@pytest.mark.parametrize("kind", KINDS)
def test_the_new_rows_are_shuffled_into_the_rest_of_the_epoch(kind, tmp_path, caplog):
    corpus = Corpus(tmp_path, kind)
    corpus.append([3] * 200)
    corpus.append([4] * 100)
    seen = samples_of(islice(feed := resumed(corpus.recipe(epochs=2), None, collate=len), 20))
    corpus.append([5] * 150)
    corpus.append([6] * 150)
    shutil.rmtree(tmp_path / "cache")  # a state is all that it takes
    rest = samples_of(resumed(corpus.recipe(epochs=2), feed.state_dict(), collate=len))
    assert "source 's': 2 appended files join it" in caplog.text
    assert sorted(each.row for each in seen + rest if each.epoch == 0) == list(range(600))
    assert 40 < sum(each.row >= 300 for each in rest[:100]) < 72  # 300 of the 540 are new
    assert rest[540:] == samples_of(sf.Feed(corpus.recipe(epochs=2), collate=len))[600:]


FILES = st.lists(st.integers(2, 9), min_size=1, max_size=8)


@given(
    st.lists(st.tuples(FILES, st.integers(0, 4)), min_size=2, max_size=4),
    st.sampled_from(["error", "split", "concat", "concat"]),
    st.sampled_from([0, 0.3]),
    st.sampled_from([None, "size >= 3"]),
    st.booleans(),
    st.integers(0, 3),
)
@settings(max_examples=60)
def test_every_target_is_trained_once_an_epoch_and_none_that_is_held_out(
    phases, oversize, holdout, where, shuffle, seed
):
    keys = {"holdout": holdout, "shuffle": shuffle, "seed": seed, "samples_per_step": 2}
    keys |= {} if oversize == "error" else {"oversize": oversize, "max_length": 4}

    def kept():
        held = held_rows(len(corpus.documents), holdout)
        rows = enumerate(corpus.documents)
        return [each for row, each in rows if row not in held and (not where or len(each) > 2)]

    with TemporaryDirectory() as folder:
        corpus, saved, targets, expected = Corpus(folder), None, {}, {}
        for number, (sizes, steps) in enumerate(phases):
            corpus.append(sizes)
            assume(kept())
            recipe = corpus.recipe(keys, where=where, epochs=3)
            feed = resumed(recipe, saved, collate=list)
            tokens = [token for each in kept() for token in each[oversize != "concat" :]]
            whole = Counter(tokens[oversize == "concat" :])
            if targets:  # the epoch of the last sample takes in the new rows
                expected[max(targets)] = whole
            for step in islice(feed, None if number == len(phases) - 1 else steps):
                assert next(iter(resumed(recipe, saved))).state == step.state
                saved = step.state
                [batch] = step.batches
                for sample, data in zip(batch.samples, batch.data, strict=True):
                    targets.setdefault(sample.epoch, Counter()).update(
                        data["input_ids"][1:].tolist()
                    )
                    expected[sample.epoch] = whole
            saved = feed.state_dict()
    assert len(targets) == 3
    assert targets == expected


def test_a_source_that_had_ended_gives_just_its_new_rows(tmp_path):
    corpus = Corpus(tmp_path)
    corpus.append([3] * 6)
    feed = sf.Feed(corpus.recipe())
    assert len(list(feed)) == 2
    corpus.append([3] * 4)
    rest = samples_of(resumed(corpus.recipe(), feed.state_dict()))
    assert sorted(each.row for each in rest) == [6, 7, 8, 9]


def test_a_window_slides_on_into_the_new_rows(tmp_path):
    corpus, window = Corpus(tmp_path), sf.Window(episodes=3)
    corpus.append([3] * 6)
    feed = sf.Feed(corpus.recipe(window=window))
    assert len(list(feed)) == 2
    corpus.append([3] * 3)
    rest = samples_of(resumed(corpus.recipe(window=window), feed.state_dict()))
    assert sorted((each.epoch, each.row) for each in rest) == [(2, 6), (2, 7), (2, 8)]


def test_show_knows_the_steps_before_the_new_files(tmp_path):
    corpus = Corpus(tmp_path, "jsonl")
    corpus.append([3] * 20)
    steps = list(islice(sf.Feed(corpus.recipe()), 3))
    corpus.append([3] * 20)
    steps += islice(resumed(corpus.recipe(), steps[-1].state), 3)
    cursor, _ = state.load(order := Order(corpus.recipe()), steps[-1].state, ())
    for step in steps:
        shown = describe_step(order, cursor, step.index, None, 1)["samples"]
        assert [each["row"] for each in shown] == [each.row for each in step.samples]


def remove(corpus):
    for path in corpus.folder.glob("part11.*"):
        path.unlink()


def swap(corpus):
    for path in corpus.folder.glob("part10.*"):
        path.rename(path.with_stem("part19"))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (remove, r"files were removed: \S+part11"),
        (lambda corpus: corpus.append([3] * 5, "part11"), r"files were edited: \S+part11"),
        (lambda corpus: corpus.append([3] * 5, "part0"), r"before old ones: \S+part0.*sort last"),
        (swap, r"in another order: \S+part11"),
    ],
)
def test_any_other_change_is_refused_by_name(kind, change, words, tmp_path):
    corpus = Corpus(tmp_path, kind)
    for _ in range(3):
        corpus.append([3] * 5)
    saved = next(iter(sf.Feed(corpus.recipe(), collate=len))).state
    change(corpus)
    corpus.append([3] * 5)
    with pytest.raises(sf.StepfeedError, match=words):
        resumed(corpus.recipe(), saved)
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(sf.StepfeedError, match=r"its files, now \S+part\d+.*must begin with"):
        resumed(corpus.recipe(), saved)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ({"where": "size > 1"}, "where changed from None to size > 1"),
        ({"holdout": 0.5}, "holdout changed from None to 0.5"),
        ({"max_length": 9}, "max_length changed from None to 9"),
    ],
)
def test_so_is_another_view(edit, words, tmp_path):
    corpus = Corpus(tmp_path)
    corpus.append([3] * 20)
    saved = next(iter(sf.Feed(corpus.recipe()))).state
    with pytest.raises(sf.StepfeedError, match=words):
        resumed(corpus.recipe(**edit), saved)


def stored_run(folder):
    corpus = Corpus(folder)
    for sizes in ([3, 9, 2, 5] * 100, [4, 7] * 50):
        corpus.append(sizes)
    views = {"where": "size > 2", "holdout": 0.1, "max_length": 8, "oversize": "concat"}
    return corpus.recipe({"samples_per_step": 2, "steps": 500}, exclude=[5, 310], **views)


def test_a_stored_state_of_a_grown_source_goes_on_as_it_did(tmp_path):
    stored = json.loads((STORED / "grown-state-2.json").read_text())
    feed = resumed(stored_run(tmp_path), stored["state"])
    assert feed.state_dict() == stored["state"]
    assert [list(each[1:]) for each in samples_of(islice(feed, 6))] == stored["samples"]
    [listing] = (tmp_path / "cache" / "listings").iterdir()
    assert json.loads(listing.read_text().replace(str(tmp_path), "")) == stored["listing"]
