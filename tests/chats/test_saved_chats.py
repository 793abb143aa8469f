"""Chats give the same tokens after datasets, pandas or a CSV has had its way with them."""

from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from chats.chat_kit import FULL, calling, in_file, marked, opened, saved, turn
from hypothesis import given, settings
from hypothesis import strategies as st

from stepfeed._corrections import Correction
from stepfeed.errors import DataError
from stepfeed.readers.literals import parse_literal

ASK, REPLY = turn("user", 'It\'s "é中"\\n?\n'), turn("assistant", "Yes.")
PAIR = {"prompt": "prompt", "chosen": "chosen", "rejected": "rejected"}


def using(name, arguments, **types):
    schema = {"type": "object", "properties": {key: {"type": t} for key, t in types.items()}}
    tool = {"type": "function", "function": {"name": name, "parameters": schema}}
    return {"messages": [ASK | {"tool_calls": None}, calling(name, arguments)], "tools": [tool]}


def loaded(records):
    return datasets.Dataset.from_json(str(in_file(records)), cache_dir="hf")


def test_objects_of_varying_shape_stay_objects_in_every_container():
    records = [
        using("find", {"by": {"year": 1}}, by="object"),
        using("find", {"by": {"genre": "x"}}, by="object", limit="integer"),
    ]
    tokenizer, dataset = saved(FULL), loaded(records)
    assert "Json" in repr(dataset.features)
    expected = marked(opened(in_file(records), tokenizer))
    assert '«@find{"by": {"year": 1}}<end>»' in expected[0]
    dataset.save_to_disk("saved")
    dataset.to_parquet("a.parquet")
    dataset.to_csv("a.csv")
    table = pq.read_table("a.parquet")
    for data in (dataset, "saved", "a.parquet", "a.csv", table, table.to_pandas()):
        assert marked(opened(data, tokenizer)) == expected
    assert marked(opened(dataset.select([1, 0]), tokenizer)) == expected[::-1]
    assert Correction.JSON_FEATURES in opened("a.parquet", tokenizer).dataset.corrections


def test_json_is_parsed_by_its_type_where_no_schema_tells():
    chats = [[ASK | {"tool_calls": None}, calling("f", {"by": {key: 1}})] for key in "ab"]
    records = [{"row": {"chat": chat, f"note{n}": n}} for n, chat in enumerate(chats)]
    loaded(records).to_parquet("a.parquet")
    for data in (loaded(records), "a.parquet"):
        first, _ = marked(opened(data, saved(FULL), field="row.chat"))
        assert first.endswith('«@f{"by": {"a": 1}}<end>»')


def test_integers_that_a_table_made_floats_are_integers_again():
    records = [using("f", {"n": 5}, n="integer"), using("g", {"n": 3.5}, n="number")]
    pd.DataFrame(records).to_parquet("a.parquet")
    for data in ("a.parquet", pd.read_parquet("a.parquet")):
        first, second = marked(opened(data, saved(FULL)))
        assert first.endswith('«@f{"n": 5}<end>»')
        assert second.endswith('«@g{"n": 3.5}<end>»')


@pytest.mark.parametrize(
    ("record", "field"),
    [
        (using("f", {"n": [1, 2], "on": True}, n="array"), "text"),
        (
            {"conversations": [{"from": "human", "value": "?"}, {"from": "gpt", "value": "!"}]},
            "text",
        ),
        ({"talk": [ASK, REPLY]}, "talk"),
        ({"prompt": [ASK], "completion": REPLY}, "text"),
        ({"instruction": "Go", "output": "No", "history": [["It's", "b"], ["c", "d"]]}, "text"),
        ({"prompt": [ASK], "chosen": REPLY, "rejected": [turn("assistant", "No.")]}, PAIR),
    ],
)
def test_chats_in_a_csv_are_chats(record, field):
    def samples(data):
        return repr(opened(data, saved(FULL), field=field).dataset.first_samples(1))

    pd.DataFrame([record]).to_csv("lists.csv")
    pd.DataFrame([record]).to_parquet("a.parquet")
    pd.read_parquet("a.parquet").to_csv("arrays.csv", index=False)
    for data in ("lists.csv", "arrays.csv", pd.read_csv("arrays.csv")):
        assert samples(data) == samples(in_file([record]))


def test_an_answer_that_only_looks_like_python_stays_text():
    record = {"prompt": "Who?", "completion": "{'role': 'admin'}"}
    assert marked(opened([record], saved(FULL))) == ["Who?«{'role': 'admin'}<end>»"]


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        (str(np.array([ASK, REPLY] * 501)), "shortened"),
        ("[{'role': 'user', 'content': open('made', 'w')}]", "no plain value"),
        ("[{'role': 'user', 'content': " + "[" * 9999, "recursion limit"),
    ],
    ids=["shortened", "code", "deep"],
)
def test_what_cannot_be_read_back_is_refused_with_the_cure(cell, cause):
    pd.DataFrame({"talk": [cell]}).to_csv("a.csv")
    with pytest.raises(DataError, match=f"line 2: .*{cause}.*JSONL or Parquet, not as CSV$"):
        opened("a.csv", saved(FULL), field="talk")
    assert not Path("made").exists()


PLAIN = st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text()


@settings(max_examples=60, derandomize=True)
@given(st.recursive(PLAIN, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner)))
def test_what_python_prints_is_read_back(value):
    assert parse_literal(repr(value)) == value
    assert parse_literal(str(np.array([{"a": value}] * 2))) == [{"a": value}] * 2
