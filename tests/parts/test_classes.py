"""Texts with a class or a score."""

import json
from pathlib import Path

import numpy as np
import pytest
from chats.chat_kit import in_file, saved
from parts.parts_kit import CLASS, ended, only_batch, recipe_of

import stepfeed as sf


def labelled(*labels):
    return [{"text": "ab", "label": label} for label in labels]


@pytest.mark.parametrize(
    ("labels", "classes", "expected"),
    [
        ([2, 0, 1.0, "3", True], None, np.array([2, 0, 1, 3, 1])),
        ([1, -0.5, "2.5", -2], None, np.array([1, -0.5, 2.5, -2], np.float32)),
        (["pos", "neg", " pos", "mixed"], None, np.array([2, 1, 2, 0])),
        (["pos", "neg", 1], ["pos", "neg"], np.array([0, 1, 1])),
        ([1, -1, "1"], [-1, 1], np.array([1, 0, 1])),
    ],
)
def test_labels_have_one_type_in_every_micro_batch(labels, classes, expected):
    field = CLASS | ({"classes": classes} if classes else {})
    [step] = sf.Feed(recipe_of(labelled(*labels), field), sf.Layout(3))
    found = {batch.samples[0].row: batch.data["labels"] for batch in step.batches}
    assert [found[row].item() for row in sorted(found)] == expected.tolist()
    assert {each.dtype for each in found.values()} == {expected.dtype}
    assert step.targets == len(labels)
    assert step.batches[0].data["input_ids"].tolist() == [ended("ab")]


@pytest.mark.parametrize("label", [None, "", float("nan"), "inf", -1, "n/a", [1], {"a": 1}, 10**30])
def test_a_bad_label_is_a_bad_record(label):
    with pytest.raises(sf.StepfeedError, match="line 2: the label 'label' is"):
        only_batch(in_file(labelled(0, label, 1)), CLASS)
    step, data = only_batch(labelled(0, label, 1), CLASS, bad_records="skip")
    assert (data["labels"].tolist(), step.metrics["bad_records/s"]) == ([0, 1], 1)


def test_names_may_come_after_many_rows_with_no_label():
    _, data = only_batch(labelled(*[None] * 300, "b", "a"), CLASS, bad_records="skip")
    assert data["labels"].tolist() == [1, 0]


def test_a_name_that_is_not_listed_is_a_bad_record():
    with pytest.raises(sf.StepfeedError, match=r"row 1: .* 'Pos', not one of \['neg', 'pos'\]"):
        only_batch(labelled("neg", "Pos"), CLASS | {"classes": ["neg", "pos"]})


def test_names_are_numbered_over_all_files_and_said(caplog):
    _, data = only_batch([in_file(labelled("b", "c")), in_file(labelled("a"))], CLASS)
    assert sorted(data["labels"].tolist()) == [0, 1, 2]
    assert "numbered in sorted order, ['a', 'b', 'c']" in caplog.text
    with pytest.raises(sf.StepfeedError, match=r"both names as labels.*`classes`"):
        only_batch([in_file(labelled("b")), in_file(labelled(0))], CLASS)


def test_sources_whose_classes_differ_share_no_micro_batch():
    def feed(field):
        sources = {name: sf.Source(labelled(name, "z"), field=field) for name in "ab"}
        return sf.Feed(sf.Recipe(sources=sources, tokenizer="bytes", samples_per_step=4))

    with pytest.raises(sf.StepfeedError, match="different classes under the same numbers"):
        feed(CLASS)
    [step] = feed(CLASS | {"classes": ["a", "b", "z"]})
    assert sorted(step.batches[0].data["labels"].tolist()) == [0, 1, 2, 2]


def test_a_truncated_text_keeps_its_closing_token_and_its_class():
    settings = {"tokenizer": saved(frame="<go> $A <end>"), "max_length": 4, "oversize": "truncate"}
    field = {"text": "{a}{b}", "label": "meta.stars"}
    step, data = only_batch([{"a": "xx", "b": "yy", "meta": {"stars": 4}}], field, settings)
    assert data["input_ids"][0, [0, -1]].tolist() == [256, 257]
    assert (step.tokens, step.targets, data["labels"].tolist()) == (4, 1, [4])


@pytest.mark.parametrize(
    "field",
    [
        {"text": "a"},
        {"chosen": "a", "label": "b"},
        {"source": "a", "target": 1},
        {"source": "a", "target": "b", "classes": ["c"]},
        *(CLASS | {"classes": classes} for classes in ([], ["a", "a"], "ab", [None])),
    ],
)
def test_a_wrong_field_is_refused_by_the_recipe_and_its_schema(field):
    import jsonschema

    from stepfeed.recipe.schema import recipe_schema

    def written(field):
        return {"samples_per_step": 1, "sources": {"s": {"data": "a.csv", "field": field}}}

    validator = jsonschema.Draft202012Validator(recipe_schema())
    assert validator.is_valid(written(CLASS | {"classes": ["a", 1]}))
    assert not validator.is_valid(written(field))
    (path := Path("recipe.json")).write_text(json.dumps(written(field)))
    with pytest.raises(sf.StepfeedError, match="field"):
        sf.Recipe.load(path)
