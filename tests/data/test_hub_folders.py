"""Folders as the Hugging Face hub lays them out, and their splits."""

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpora import indexed, jsonl, texts_of, write
from reading.reading_kit import write_tar

from stepfeed.errors import DataError, SettingError

CONFIGS = """---
license: mit
configs:
- config_name: small
  data_files: small/*.jsonl
- config_name: full
  default: true
  data_files:
  - split: train
    path: [full/b.jsonl, full/a*]
  - split: hard
    path: full/c.jsonl
tags: [tides]
---
# Tides
"""


def hub(folder, *names, card="# Tides\n"):
    """Each file holds one text: its own name."""
    write(folder / "README.md", card)
    write(folder / ".gitattributes", "*.parquet filter=lfs")
    for name in names:
        path = write(folder / name, jsonl([name]))
        if path.suffix == ".parquet":
            pq.write_table(pa.table({"text": [name]}), path)
    return folder


@pytest.mark.parametrize(
    ("names", "card"),
    [
        (
            [
                "data/train-00000-of-00002.parquet",
                "data/train-00001-of-00002.parquet",
                "data/test-00000-of-00001.parquet",
            ],
            "",
        ),
        (["data/train-00000-of-00001.parquet", "data/test_sft-00000-of-00001.parquet"], ""),
        (["my_train.jsonl", "dev.jsonl", "test.jsonl"], ""),
        (["train/a.jsonl", "train/test.jsonl", "testing/a.jsonl"], ""),
        (["a.jsonl", "more/b.jsonl"], ""),
        (["small/a.jsonl", "full/a1.jsonl", "full/b.jsonl", "full/c.jsonl"], CONFIGS),
    ],
    ids=range(6),
)
def test_every_split_is_the_one_that_the_library_finds(tmp_path, names, card):
    folder = hub(tmp_path / "hub", *names, card=card)
    expected = datasets.load_dataset(str(folder), cache_dir=str(tmp_path / "library"))
    for name in ("LICENSE", "prepare.py", "dataset_infos.json", "plot.png"):
        write(folder / name, "{}")
    assert texts_of(indexed(folder)) == list(expected["train"]["text"])
    for split, dataset in expected.items():
        assert texts_of(indexed(folder, split=split)) == list(dataset["text"])


def test_a_card_as_windows_saves_it(tmp_path):
    card = CONFIGS.replace("\n", "\r\n").encode("utf-8-sig")
    folder = hub(tmp_path, "full/a.jsonl", "full/b.jsonl", "full/c.jsonl", card=card)
    assert texts_of(indexed(folder, split="hard")) == ["full/c.jsonl"]


def test_the_advice_for_several_configs_gives_one(tmp_path):
    card = CONFIGS.replace("  default: true\n", "")
    with pytest.raises(SettingError, match=r"configs \['small', 'full'\], and no default") as error:
        indexed(hub(tmp_path, "small/a.jsonl", "full/b.jsonl", card=card))
    assert texts_of(indexed(str(error.value).rpartition("such as ")[2])) == ["small/a.jsonl"]


@pytest.mark.parametrize(
    ("card", "names", "message"),
    [
        (CONFIGS, ["full/b.jsonl"], r"names 'full/a\*', and no file matches"),
        (CONFIGS.replace("full/b", "../b"), [], "outside the folder"),
        ("---\nconfigs: [1\n---\n", [], "`configs` of .*README.md cannot be read"),
        ("---\nconfigs: [1]\n---\n", [], "`configs` of .*README.md cannot be read"),
        ("", ["train.jsonl", "train.parquet"], "may be copies"),
    ],
    ids=range(5),
)
def test_a_folder_that_leaves_a_doubt_is_refused(tmp_path, card, names, message):
    with pytest.raises(DataError, match=message):
        indexed(hub(tmp_path, *names, card=card))


def test_a_missing_split_lists_those_that_exist(tmp_path):
    with pytest.raises(SettingError, match=r"splits \['validation', 'test'\], and not 'train'"):
        indexed(hub(tmp_path, "dev.jsonl", "test.jsonl"))
    assert texts_of(indexed(tmp_path, split="dev")) == ["dev.jsonl"]


def test_files_of_no_split_are_named(tmp_path, caplog):
    assert texts_of(indexed(hub(tmp_path, "train.jsonl", "extra.jsonl"))) == ["train.jsonl"]
    assert "extra.jsonl', are of no split" in caplog.text


def test_tar_shards(tmp_path):
    for split in ("train", "test"):
        write_tar(hub(tmp_path) / f"{split}-000.tar", [("a.txt", split.encode())])
    assert texts_of(indexed(tmp_path, field="txt")) == ["train"]


def test_with_no_card_a_folder_is_all_its_files_unless_a_split_is_named(tmp_path, caplog):
    folder = hub(tmp_path / "train-data", "test.jsonl", "train.jsonl")
    (folder / "README.md").unlink()
    for data in (folder, folder / "*.jsonl"):
        caplog.clear()
        assert texts_of(indexed(data)) == ["test.jsonl", "train.jsonl"]
        assert "set `split` to take one" in caplog.text
        assert texts_of(indexed(data, split="test")) == ["test.jsonl"]
    with pytest.raises(SettingError, match="`split` does not apply"):
        indexed(["a", "b"], split="test")


def test_a_readme_among_texts_is_one_more(tmp_path):
    write(tmp_path / "a.txt", "a")
    assert texts_of(indexed(hub(tmp_path))) == ["# Tides\n", "a"]
