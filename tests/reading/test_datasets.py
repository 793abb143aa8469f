import shutil

import datasets
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reading.reading_kit import data_of, one_step, read_all, source_of, store_of, tokens_of

import stepfeed as sf
from stepfeed.collate.fields import count_targets
from stepfeed.errors import DataError, SettingError
from stepfeed.formats import in_memory
from stepfeed.formats.hugging_face import saved

PACKED = sf.Layout(64, packed=True)
ROWS = [[1, 2, 3], [4], [5, 6], [7, 8, 9, 10]]


def dataset(**columns):
    """A dataset of several Arrow batches, as real ones are."""
    return datasets.Dataset(pa.Table.from_batches(pa.table(columns).to_batches(3)))


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data,
        lambda data: data.shuffle(seed=1),
        lambda data: data.select([1, 2, 3]),
        lambda data: data.select([3, 0, 3]),
        lambda data: datasets.concatenate_datasets([data, data]),
        lambda data: data.with_format("numpy"),
        lambda data: data.cast_column("input_ids", datasets.LargeList(datasets.Value("uint8"))),
    ],
)
@pytest.mark.parametrize("saved", [False, True])
def test_tokens_are_read_in_place_as_the_library_gives_them(tmp_path, change, saved):
    labels = [[-100 if token % 2 else token for token in row] for row in ROWS]
    masks = [[1] * len(row) for row in ROWS]
    data = change(dataset(input_ids=ROWS, labels=labels, attention_mask=masks, text=[*"abcd"]))
    cutting = {"max_length": 3, "oversize": "split"}
    expected = one_step(list(data), PACKED, **cutting)
    if saved:
        data.save_to_disk(tmp_path / "saved", num_shards=2)
        data = tmp_path / "saved"
    step = one_step(data, PACKED, **cutting)
    assert (data_of(step), step.targets) == (data_of(expected), expected.targets)
    assert store_of(data).copy_tokens


def test_no_row_passes_through_python(monkeypatch):
    data = dataset(input_ids=ROWS).shuffle(seed=0)
    monkeypatch.setattr(datasets.Dataset, "__getitem__", lambda *_: pytest.fail("a row was read"))
    assert one_step(data, PACKED).tokens == 10


@st.composite
def token_columns(draw):
    lengths = draw(st.lists(st.integers(0, 5), min_size=1, max_size=8).filter(any))

    def lists(values, lengths=lengths):
        rows = [draw(st.lists(values, min_size=length, max_size=length)) for length in lengths]
        return pa.array(rows, pa.list_(pa.int32()))

    label = st.sampled_from([-100, 1])
    columns = {"input_ids": lists(st.integers(0, 9))}
    kind = draw(st.sampled_from(["none", "each token", "class"]))
    if kind != "none":
        columns["labels"] = [draw(label) for _ in lengths] if kind == "class" else lists(label)
    for mask in draw(st.sets(st.sampled_from(["attention_mask", "completion_mask"]))):
        columns[mask] = lists(st.integers(0, 1))
    return columns


@settings(max_examples=60)
@given(token_columns())
def test_counts_by_column_agree_with_counts_by_row(columns):
    data = dataset(**columns)
    source, rows = source_of(data, field=None), np.arange(len(data))
    sizes = source.sizes[rows]
    assert sizes.tolist() == [len(sample["input_ids"]) for sample in data]
    for starts in (0 * sizes, sizes // 2):
        expected = list(map(count_targets, data, starts, sizes))
        assert source.targets(rows, starts, sizes).tolist() == expected


def test_other_columns_come_along_and_give_sizes():
    data = dataset(input_ids=ROWS, label=[0, 1, 0, 1])
    assert data_of(one_step(data, PACKED))[0]["label"] == [0, 1, 0, 1]
    records = dataset(x=[0.5, 1.5], meta=[{"atoms": 3}, {"atoms": 5}]).select([1, 0])
    step = one_step(sf.Source(records, sizes="meta.atoms"), PACKED)
    assert [sample.stop for sample in step.samples] == [5, 3]
    assert sorted(data_of(step)[0]["x"]) == [0.5, 1.5]


def test_tokens_may_have_another_name():
    data = dataset(doc=[{"Tokens": row} for row in ROWS])
    assert tokens_of(store_of(data, field="doc.tokens")) == ROWS
    with pytest.raises(DataError, match=r"no field 'ids'.*'doc\.Tokens'"):
        store_of(data, field="ids")


def test_a_transform_is_applied():
    data = dataset(n=[1, 2]).with_transform(lambda b: {"input_ids": [[7] * n for n in b["n"]]})
    assert tokens_of(store_of(data)) == [[7], [7, 7]]


def test_text_is_tokenized_in_the_order_of_the_dataset():
    data = dataset(text=[*"abcdefg"]).select([6, 0, 4, 0])
    assert tokens_of(store_of(data, tokenizer="bytes")) == [[c, 256] for c in b"gaea"]


def test_a_missing_value_is_an_error_or_a_counted_skip():
    data = dataset(input_ids=[[1], None, [2, None], [3]])
    with pytest.raises(DataError, match="row 1"):
        store_of(data)
    store = store_of(data, bad_records="skip")
    assert (tokens_of(store), store.losses()) == ([[1], [3]], {"bad_records": 2})


@pytest.mark.parametrize("columns", [{"input_ids": ROWS}, {"text": [*"abcd"]}, {"x": [1.0, 2.0]}])
def test_a_fingerprint_follows_the_content_and_not_its_place(tmp_path, columns):
    def fingerprint(data):
        return store_of(data, tokenizer="bytes").fingerprint

    data = dataset(**columns)
    data.save_to_disk(tmp_path / "saved", num_shards=2)
    assert fingerprint(data) == fingerprint(tmp_path / "saved")
    assert fingerprint(data) != fingerprint(data.select(range(len(data))[::-1]))


def test_counts_of_a_large_dataset_are_kept(monkeypatch):
    monkeypatch.setattr(saved, "_CACHED_FROM", 0)
    data = dataset(input_ids=ROWS)
    store_of(data)
    assert store_of(data.select([3, 1])).sizes[np.arange(2)].tolist() == [4, 1]
    monkeypatch.setattr(in_memory, "_count_batch", lambda _: pytest.fail("counted again"))
    assert store_of(data).sizes[np.arange(4)].tolist() == [3, 1, 2, 4]


def test_saved_images_are_decoded(tmp_path):
    features = datasets.Features({"image": datasets.Image()})
    data = datasets.Dataset.from_dict({"image": [np.zeros((2, 3), np.uint8)]}, features)
    data.save_to_disk(tmp_path / "saved")
    assert read_all(store_of(tmp_path / "saved"))[0]["image"].size == (3, 2)


def test_a_split_is_train_unless_another_is_named(tmp_path):
    data = dataset(input_ids=ROWS)
    splits = datasets.DatasetDict(test=data.select([1]), train=data)
    splits.save_to_disk(tmp_path / "saved")
    for given_data in (splits, tmp_path / "saved"):
        assert tokens_of(store_of(given_data)) == ROWS
        assert tokens_of(store_of(given_data, split="test")) == [[4]]
        with pytest.raises(
            SettingError, match=r"\['test', 'train'\], and not 'trian'.*mean 'train'"
        ):
            store_of(given_data, split="trian")
    with pytest.raises(SettingError, match="remove `split`"):
        store_of(data, split="test")
    with pytest.raises(SettingError, match="set `split`; choose from a, b"):
        store_of(datasets.DatasetDict(a=data, b=data))
    assert tokens_of(store_of(tmp_path / "saved" / "train")) == ROWS
    assert tokens_of(store_of(datasets.DatasetDict(only=data))) == ROWS


def test_a_saved_dataset_that_is_cut_anywhere_is_refused(tmp_path):
    dataset(input_ids=ROWS).save_to_disk(tmp_path / "saved")
    [file] = (tmp_path / "saved").glob("*.arrow")
    whole = file.read_bytes()
    for length in range(0, len(whole), 8):
        file.unlink()
        file.write_bytes(whole[:length])
        with pytest.raises(DataError, match="not a whole saved dataset"):
            store_of(tmp_path / "saved")
    shutil.move(file, tmp_path)
    with pytest.raises(DataError, match=file.name):
        store_of(tmp_path / "saved")


def test_damage_inside_a_saved_dataset_is_refused(tmp_path):
    dataset(input_ids=ROWS, text=["mark"] * 4).save_to_disk(tmp_path / "saved")
    [file] = (tmp_path / "saved").glob("*.arrow")
    file.write_bytes(file.read_bytes().replace(b"mark", b"\xffark"))
    with pytest.raises(DataError, match="not a whole saved dataset"):
        store_of(tmp_path / "saved")
