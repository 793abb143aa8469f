"""Sources and targets, for an encoder and a decoder."""

import pytest
from parts.parts_kit import END, TRANSLATION, ended, only_batch, recipe_of

import stepfeed as sf

RECORDS = [{"source": "abc", "target": "d"}, {"source": "e", "target": "fg"}]


def test_each_side_is_padded_to_its_own_longest():
    step, data = only_batch(RECORDS, {"source": "!{source}", "target": "target"})
    assert (step.samples.sizes.tolist(), step.targets) == ([7, 6], 5)
    assert {name: array.tolist() for name, array in data.items()} == {
        "input_ids": [ended("!abc"), [*ended("!e"), 0, 0]],
        "attention_mask": [[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]],
        "labels": [[*ended("d"), -100], ended("fg")],
        "decoder_attention_mask": [[1, 1, 0], [1, 1, 1]],
    }


def test_tokens_are_used_as_they_are():
    records = [{"input_ids": [5, 6, 7], "labels": [8, 9, 1]}, {"input_ids": [5], "labels": []}]
    field = {"source": "input_ids", "target": "labels"}
    step, data = only_batch(records, field, {"tokenizer": None}, bad_records="skip")
    assert (data["input_ids"].tolist(), data["labels"].tolist()) == ([[5, 6, 7]], [[8, 9, 1]])
    assert (step.targets, step.metrics["bad_records/s"]) == (3, 1)


@pytest.mark.parametrize(
    ("source", "target", "ids", "labels"),
    [
        ("abcdefgh", "x", ended("abc"), ended("x")),
        ("a", "stuvwxyz", ended("a"), list(b"stuv")),
        ("abcdefgh", "stuvwxyz", ended("ab"), list(b"stu")),
    ],
)
def test_truncation_takes_from_the_longer_side(source, target, ids, labels):
    settings = {"max_length": 6, "oversize": "truncate"}
    step, data = only_batch([{"source": source, "target": target}], TRANSLATION, settings)
    assert (data["input_ids"].tolist(), data["labels"].tolist()) == ([ids], [labels])
    assert (step.targets, step.metrics["truncated/s"], ids[-1]) == (len(labels), 1, END)


def test_splitting_and_packing_are_refused():
    with pytest.raises(sf.StepfeedError, match="set oversize to truncate or skip"):
        only_batch(RECORDS, TRANSLATION, {"max_length": 4, "oversize": "split"})
    with pytest.raises(sf.StepfeedError, match="use a padded layout"):
        sf.Feed(recipe_of(RECORDS, TRANSLATION), sf.Layout(64, packed=True))
