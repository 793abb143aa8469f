"""An error names the cause, and its advice trains the right thing."""

from pathlib import Path

import pandas as pd
import pytest
from chats.chat_kit import SIMPLE, calling, opened, saved, turn
from parts.parts_kit import CLASS, TRANSLATION, recipe_of

import stepfeed as sf


def refusal(*arguments, **keys):
    with pytest.raises(sf.StepfeedError) as caught:
        opened(*arguments, **keys)
    return str(caught.value)


def test_skip_is_not_offered_for_a_template_with_no_tools():
    message = refusal([{"messages": [turn("user", "?"), calling("f", {})]}], saved(SIMPLE))
    assert message.endswith("set `chat_template` to one that renders tools")


@pytest.mark.parametrize(
    ("name", "text"), [("a.csv", "text\ncafé"), ("a.jsonl", '{"text": "café"}'), ("a.txt", "café.")]
)
def test_skip_is_not_offered_for_an_encoding(name, text):
    Path(name).write_text(text, "latin-1")
    assert refusal(name, "bytes").endswith("convert it to UTF-8; if not, mend that byte")


@pytest.mark.parametrize("field", ["text", CLASS])
def test_a_frame_that_was_saved_by_columns_is_named(field):
    frame = pd.DataFrame({"text": ["a", "b"], "label": [0, 1]})
    frame.to_json("a.json")
    assert 'orient="records", lines=True' in refusal("a.json", "bytes", field=field)
    frame.to_json("a.json", orient="records", lines=True)
    assert len(opened("a.json", "bytes", field=field).dataset) == 2


@pytest.mark.parametrize(("name", "keys"), [("a.tsv", {}), ("a.txt", {"format": "tsv"})])
def test_a_table_with_no_header_is_told_to_get_one(name, keys):
    Path(name).write_text(rows := "Go.\tVa !\nHi.\tSalut !\n")
    message = refusal(name, "bytes", field=TRANSLATION)
    assert "add a first line that names the columns" in message
    assert ("`format: tsv`" in message) == bool(keys)
    Path(name).write_text(f"source\ttarget\n{rows}")
    assert len(opened(name, "bytes", field=TRANSLATION, **keys).dataset) == 2


def test_only_the_missing_field_is_called_missing():
    field = {"prompt": "Q: {questoin}", "completion": "answer"}
    message = refusal([{"question": "?", "answer": "!"}], "bytes", field=field)
    assert "no field 'questoin' (" in message
    assert message.endswith("did you mean 'question' in `field`?")


def test_a_label_that_is_left_out_draws_a_notice(caplog):
    (frame := pd.DataFrame({"text": ["a"], "label": ["good"]})).to_csv("a.csv", index=False)
    frame.to_parquet("a.parquet")
    for data in ("a.csv", "a.parquet", frame):
        caplog.clear()
        opened(data, "bytes", field="text")
        assert not caplog.text
        opened(data, "bytes")
        assert "set `field: {text: text, label: label}`" in caplog.text


@pytest.mark.parametrize(("good", "is_warned"), [(1, True), (99, False)])
def test_a_large_share_of_skipped_records_is_warned_of(good, is_warned, caplog):
    records = [{"text": "a"}] * good + [{"text": None}]
    run = sf.forecast(recipe_of(records, "text", bad_records="skip"))
    assert any("skips 1 of" in warning for warning in run.warnings) == is_warned
    assert ("skips 1 of 2 records as bad (50%)" in caplog.text) == is_warned
