import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpora import indexed, jsonl, samples_of, write

from stepfeed.errors import DataError
from stepfeed.storage import spool


@pytest.fixture(params=["jsonl", "parquet", "csv"])
def saved(request, tmp_path):
    def save(records):
        path = tmp_path / f"a.{request.param}"
        if request.param == "parquet":
            pq.write_table(pa.Table.from_pylist(records), path)
        elif request.param == "csv":
            rows = [records[0], *(record.values() for record in records)]
            write(path, "".join(",".join(f'"{cell}"' for cell in row) + "\n" for row in rows))
        else:
            write(path, jsonl(records))
        return path

    return save


def rows_of(store):
    return [
        {name: np.asarray(row).tolist() for name, row in sample.items()}
        for sample in samples_of(store)
    ]


def test_tokens_are_taken_as_they_are(saved):
    records = [{"input_ids": ids} for ids in ([1, 2, 3], [65_536], [2**31, 2**63 - 1])]
    store = indexed(saved(records), tokenizer=None)
    assert rows_of(store) == records
    assert store.sizes[np.arange(3)].tolist() == [3, 1, 2]


def test_targets_are_right_after_any_cut(saved):
    labels = [5, -100, 7, -100, 9, 10]
    store = indexed(saved([{"input_ids": [5, 6, 7, 8, 9, 10], "labels": labels}]))
    cuts = np.array([(start, stop) for stop in range(1, 7) for start in range(stop)])
    counted = store.count_targets(np.zeros(len(cuts), int), *cuts.T)
    assert counted.tolist() == [sum(x != -100 for x in labels[a + 1 : b]) for a, b in cuts]


def test_padding_is_dropped_and_masks_become_labels(saved):
    record = {"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1], "loss_mask": [0.0, 0.0, 1.0]}
    assert rows_of(indexed(saved([record]))) == [
        {"input_ids": [5, 6], "labels": [-100, 6], "loss_mask": [0, 1]}
    ]


@pytest.mark.parametrize(
    ("ids", "labels", "message"),
    [
        ([1, -2], [1, 2], "has the negative token -2"),
        ([1, 2.5], [1, 2], "not a list of 64-bit integers"),
        ([1, 2], [1], "'labels' has 1 values for 2 tokens"),
        ([1, 2], [1, -1], "a label is negative"),
    ],
)
def test_bad_rows_of_tokens(saved, ids, labels, message):
    good = {"input_ids": [3, 4], "labels": [-100, 4]}
    path = saved([good, {"input_ids": ids, "labels": labels}])
    with pytest.raises(DataError, match=message):
        indexed(path)
    assert rows_of(indexed(path, bad_records="skip")) == [good]


def test_an_id_past_64_bits_does_not_wrap(tmp_path):
    column = pa.array([[2**63]], pa.list_(pa.uint64()))
    pq.write_table(pa.table({"input_ids": column}), tmp_path / "a.parquet")
    for path in (tmp_path / "a.parquet", write(tmp_path / "a.jsonl", jsonl([[1, 2**64]]))):
        with pytest.raises(DataError, match="not a list of 64-bit integers"):
            indexed(path)


@pytest.mark.parametrize("in_memory", [64, 1 << 20])
def test_a_shard_widens_its_ids_and_gains_labels_as_it_goes(tmp_path, monkeypatch, in_memory):
    monkeypatch.setattr("stepfeed.readers.blocks.BLOCK_BYTES", 64)
    monkeypatch.setattr(spool, "MOST_IN_MEMORY", in_memory)
    records = [{"input_ids": [1, 2**bits - 1]} for bits in range(63)]
    records[40]["labels"] = [-100, -100]
    store = indexed(write(tmp_path / "a.jsonl", jsonl(records)))
    assert rows_of(store) == [{"labels": record["input_ids"]} | record for record in records]
    rows = np.arange(63)
    assert store.count_targets(rows, rows * 0, rows * 0 + 2).tolist() == (rows != 40).tolist()


def test_tokens_and_other_records_do_not_share_a_source(tmp_path):
    write(tmp_path / "data/a.jsonl", jsonl([{"input_ids": [1]}]))
    write(tmp_path / "data/b.jsonl", jsonl([{"atoms": 3}]))
    with pytest.raises(DataError, match=r"both tokens and other records, from .*b\.jsonl"):
        indexed(tmp_path / "data", tokenizer=None)
