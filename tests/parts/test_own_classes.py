"""`classes` against the numbers and names that the data has of its own."""

import datasets
import pytest
from parts.parts_kit import CLASS, only_batch

import stepfeed as sf


def labels_of(data, classes, **keys):
    return only_batch(data, CLASS | {"classes": classes}, **keys)[1]["labels"].tolist()


def named(names):
    dataset = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [0, 1, 1]})
    return dataset.cast_column("label", datasets.ClassLabel(names=names))


def test_a_class_label_is_matched_by_name_in_every_container():
    dataset = named(["bad", "good"])
    dataset.save_to_disk("saved")
    dataset.to_parquet("a.parquet")
    for data in (dataset, dataset.select([0, 2, 1]), "saved", "a.parquet", dataset.data.table):
        assert labels_of(data, ["good", "bad"]) == [1, 0, 0]
    assert labels_of(named(["good", "bad"]), ["good", "bad"]) == [0, 1, 1]


def test_classes_that_share_no_name_with_a_class_label_are_refused():
    with pytest.raises(sf.StepfeedError, match=r"names its classes \['neg', 'pos'\]"):
        labels_of(named(["neg", "pos"]), ["positive", "negative"], bad_records="skip")


@pytest.mark.parametrize("bad_records", ["error", "skip"])
def test_labels_that_count_from_one_are_named_and_never_skipped(bad_records):
    records = [{"text": "a", "label": label} for label in (1, 2, 3, 4)]
    with pytest.raises(sf.StepfeedError, match=r"count from 1.*\[1, 2, 3, 4\]") as caught:
        labels_of(records, list("abcd"), bad_records=bad_records)
    assert "skip" not in str(caught.value)
    assert labels_of(records, [1, 2, 3, 4]) == [0, 1, 2, 3]


def test_an_unknown_label_gets_a_short_list_and_the_nearest_class():
    classes = [*(f"topic_{n}" for n in range(76)), "Refund_not_showing_up"]
    with pytest.raises(sf.StepfeedError, match=r"9', and 67 more\]: did you mean 'Refund_not_"):
        labels_of([{"text": "a", "label": "refund_not_showing_up"}], classes)
