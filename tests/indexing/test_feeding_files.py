"""Files all the way to a step."""

import gzip
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from corpora import jsonl, numbered, write

import stepfeed as sf


def steps_of(source, **recipe):
    recipe = {"tokenizer": "bytes", "tokens_per_step": 64, "shuffle": False} | recipe
    return list(sf.Feed(sf.Recipe(sources={"web": source}, **recipe), sf.Layout(64, packed=True)))


def learned(step):
    labels = [batch.data["labels"] for batch in step.batches]
    return sorted(label for array in labels for label in array[array != -100].tolist())


@pytest.mark.parametrize(
    ("oversize", "expected"), [("split", [*b"answer", 256]), ("truncate", [*b"an"])]
)
def test_only_the_answer_is_learned_after_a_cut(tmp_path, oversize, expected):
    path = write(tmp_path / "a.jsonl", jsonl([{"prompt": "Q: ", "completion": "answer"}]))
    [step] = steps_of(path, max_length=5, oversize=oversize)
    assert learned(step) == sorted(expected)
    assert step.targets == len(expected)


def test_a_sample_that_is_too_long_is_named_by_file_and_line(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl(["short", "x" * 99]))
    with pytest.raises(sf.StepfeedError, match=r"a\.jsonl, line 2"):
        steps_of(path, max_length=50)


def test_skipped_records_show_in_the_metrics(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl(["a", "", {"text": None}]))
    [step] = steps_of(sf.Source(path, bad_records="skip"))
    assert step.metrics["bad_records/web"] == 2


@pytest.mark.parametrize("sizes", ["atoms", lambda record: int(record["Atoms"])])
def test_records_take_their_sizes_from_a_column_or_a_function(tmp_path, sizes):
    path = write(tmp_path / "a.csv", "Molecules\n\ntext;Atoms\nwater;3\nbenzene;12\n")
    [step] = steps_of(sf.Source(path, sizes=sizes))
    assert [sample.stop for sample in step.samples] == [3, 12]


def test_a_blends_function_sees_the_text_of_files_and_of_lists(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl(["one two three"] * 9))
    recipe = sf.Recipe(
        sources={"long": path, "short": ["one"] * 9},
        blend=sf.Blend(by=lambda sample: len(sample["text"].split())),
        tokenizer="bytes",
        samples_per_step=8,
        steps=1,
    )
    [step] = sf.Feed(recipe, sf.Layout(64))
    assert sum(sample.source == "short" for sample in step.samples) == 6


def test_a_feed_goes_on_after_it_is_pickled(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl(numbered(12)))
    feed = sf.Feed(sf.Recipe(sources={"web": path}, tokenizer="bytes", samples_per_step=4))
    next(iter(feed))
    copy = pickle.loads(pickle.dumps(feed))
    rest = [learned(step) for step in feed]
    assert [learned(step) for step in copy] == rest
    assert len(rest) == 2


def test_a_run_goes_on_after_its_folder_is_moved_and_refuses_other_data(tmp_path):
    def feed(folder):
        return sf.Feed(sf.Recipe.load(folder / "recipe.yaml"), sf.Layout(64))

    recipe = "{tokenizer: bytes, samples_per_step: 4, sources: {web: {data: '*.gz'}}}"
    here = write(tmp_path / "here/recipe.yaml", recipe).parent
    write(here / "a.gz", gzip.compress(jsonl(numbered(12)).encode()))
    with ThreadPoolExecutor() as executor:
        sf.index(sf.Recipe.load(here / "recipe.yaml"), executor=executor)
    first, *rest = feed(here)
    there = here.rename(tmp_path / "there")
    (moved := feed(there)).load_state_dict(first.state)
    assert [step.samples for step in moved] == [step.samples for step in rest]
    write(there / "a.gz", gzip.compress(jsonl(numbered(12, "DOC")).encode()))
    with pytest.raises(sf.StepfeedError, match="'web'"):
        feed(there).load_state_dict(first.state)
