"""Files and folders that must be read whole, or refused with the cause."""

import bz2
import gzip
import lzma
import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpora import indexed, jsonl, samples_of, texts_of, write
from data.containers import recipe_of
from reading.reading_kit import store_of, tokens_of, write_megatron, write_tar

import stepfeed as sf
from stepfeed.errors import DataError, SettingError, StateError, StoreError
from stepfeed.storage.compression import zstd

A, B = jsonl(["a"]).encode(), jsonl(["b"]).encode()


def long_window(content):
    """As `zstd --long=31` writes from a pipe."""
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    return packer.compress(content) + packer.flush()


@pytest.mark.parametrize(
    "content",
    [
        long_window(A + B),
        b"\x50\x2a\x4d\x18\2\0\0\0hi" + zstd.compress(A) + zstd.compress(B),
        lzma.compress(A) + bytes(4) + lzma.compress(B) + bytes(512),
        lzma.compress(A + B, check=lzma.CHECK_SHA256, preset=9 | lzma.PRESET_EXTREME),
        bz2.compress(b"") + bz2.compress(A, 1) + bz2.compress(B),
        gzip.compress(A, 0) + bytes(9) + gzip.compress(B) + bytes(512),
    ],
    ids=["long window", "skippable frame", "padded xz", "xz -9e", "empty bzip2", "padded gzip"],
)
def test_a_sound_compressed_file_with_unusual_settings(tmp_path, content):
    assert texts_of(indexed(write(tmp_path / "a.jsonl.gz", content))) == ["a", "b"]


@pytest.mark.parametrize("library", [bz2, gzip, lzma, zstd])
def test_damage_after_the_first_stream_is_not_taken_for_the_end(tmp_path, library):
    content = library.compress(A) + b"?" + library.compress(B)[1:]
    with pytest.raises(DataError, match="damaged or cut short"):
        indexed(write(tmp_path / "a.jsonl", content))


@pytest.mark.parametrize(
    "content",
    [",smiles\n0,CCO\n1,CCN\n", ";;smiles\n0;a;CCO\n1;b;CCN\n", "Set,\n,smiles\n0,CCO\n1,CCN"],
)
def test_a_header_with_unnamed_index_columns(tmp_path, content):
    store = indexed(write(tmp_path / "a.csv", content), field=None)
    assert samples_of(store) == [{"smiles": "CCO"}, {"smiles": "CCN"}]


def test_a_title_that_no_field_confirms_is_named(tmp_path, caplog):
    indexed(write(tmp_path / "a.csv", "Molecules\n\nid,smiles\n0,CCO\n"), field=None)
    assert "a.csv: line 3 is taken as the header" in caplog.text


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_half_an_emoji_in_an_unused_field(tmp_path, name):
    record = '{"text": "High tide.", "title": "Cut \\ud83c"}'
    path = write(tmp_path / name, record if name == "a.jsonl" else f"[\n{record}\n]")
    assert texts_of(indexed(path)) == texts_of(indexed(path, keep_text=True)) == ["High tide."]
    assert samples_of(indexed(path, field=None))[0]["title"] == "Cut \ud83c"


def test_empty_shards_among_good_ones(tmp_path):
    pq.write_table(pa.table({"text": pa.array([], pa.string())}), tmp_path / "0.parquet")
    write(tmp_path / "1.jsonl.gz", gzip.compress(b""))
    write(tmp_path / "2.csv", "id,text\n")
    write(tmp_path / "3.jsonl", A)
    assert texts_of(indexed(tmp_path)) == ["a"]
    write_tar(tmp_path / "0.tar", [])
    write_tar(tmp_path / "1.tar", [("a.txt", b"a")])
    assert texts_of(indexed(tmp_path / "*.tar", field="txt")) == ["a"]


def test_a_glob_takes_folders_of_parts(tmp_path, caplog):
    for name in ("2023.json", "2024.json/part-0.json", "old/a.json", "year=1/a.json"):
        write(tmp_path / name, jsonl([name]))
    write(tmp_path / "2024.json/_SUCCESS", "")
    assert texts_of(indexed(tmp_path / "*.json")) == ["2023.json", "2024.json/part-0.json"]
    assert texts_of(indexed(tmp_path / "year=*")) == ["year=1/a.json"]
    assert len(indexed(tmp_path / "**/*.json")) == 4
    assert caplog.text == ""
    assert len(indexed(tmp_path / "*")) == 2
    assert "/old is left out" in caplog.text


@pytest.mark.parametrize("mode", [0o000, 0o444, 0o111])
def test_an_unreadable_subfolder_is_an_error(tmp_path, mode):
    for name in ("open/a.jsonl", "shut/a.jsonl"):
        write(tmp_path / "data" / name, A)
    (tmp_path / "data/shut").chmod(mode)
    patterns = ["data", "data/**/*.jsonl", "data/*/*.jsonl", *["data/*/a.jsonl"] * (mode != 0o111)]
    code = (
        "import stepfeed as sf, sys\nfor data in sys.argv[1:]:\n"
        " try: sf.index(sf.Recipe(sources={'s': data}, tokenizer='bytes', samples_per_step=1))\n"
        " except sf.StepfeedError as error: print(error)"
    )
    # Root reads anywhere, unless it gives that up.
    prefix = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)
    try:
        out = subprocess.check_output(
            [*prefix, sys.executable, "-c", code, *patterns], cwd=tmp_path
        )
    finally:
        (tmp_path / "data/shut").chmod(0o755)
    errors = out.decode().splitlines()
    assert ["data/shut" in e and "Permission denied" in e for e in errors] == [True] * len(patterns)


def test_a_link_to_a_folder_with_no_matches_is_harmless(tmp_path):
    write(tmp_path / "data/a.jsonl", A)
    write(tmp_path / "env/lib/a.py", "")
    (tmp_path / "env/lib64").symlink_to("lib")
    assert texts_of(indexed(tmp_path / "**/*.jsonl")) == ["a"]


def test_names_with_no_suffix_are_data_if_they_are_on_the_disk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("web_document", "books_document"):
        write_megatron(name, [[len(name)]])
    for name in ("part-0", "part-1", "more/part-2"):
        write(tmp_path / name, jsonl([name]))
    assert tokens_of(indexed(["web_document", "books_document"])) == [[12], [14]]
    for names in (["part-*"], ["part-{0..1}"], ("part-0", "part-1")):
        assert texts_of(indexed(names)) == ["part-0", "part-1"]
    for names in (["web_document", "book_document"], ["more", "mroe"]):
        with pytest.raises(DataError, match=f"{names[1]} does not exist"):
            indexed(names)
    for texts in (["more", "or less"], ["*", "?", "yes"]):
        assert texts_of(indexed(texts)) == texts


@pytest.mark.parametrize(
    "content",
    ["__module__: megatron.energon\n__class__: Metadataset\n", "steps: 9\nsources:\n  a: a.txt\n"],
)
def test_a_description_of_data_is_not_trained_on(tmp_path, content):
    with pytest.raises(DataError, match=r"describes a dataset.*`format: text`"):
        indexed(path := write(tmp_path / "mix.yaml", content))
    assert texts_of(indexed(path, format="text")) == [content]
    write(tmp_path / "notes.yaml", "tide: high\n")
    assert texts_of(indexed(tmp_path / "n*.yaml")) == ["tide: high\n"]


def test_text_under_the_suffix_of_raw_tokens(tmp_path):
    assert texts_of(indexed(write(tmp_path / "a.bin", "High tide.\n"))) == ["High tide.\n"]


def test_the_recipe_may_name_the_format(tmp_path):
    path = write(tmp_path / "a.dat", "text\na\n")
    assert texts_of(indexed(path)) == ["text\na\n"]
    assert texts_of(indexed(path, format="csv")) == ["a"]
    assert texts_of(indexed(write(path, "tide".encode("utf-16-le")), format="text")) == ["tide"]
    with pytest.raises(SettingError, match="did you mean 'json'"):
        indexed(path, format="jsonl")


def pets(path, word):
    """Rewrite a shard, with a change in its middle that keeps its size and its time."""
    write_tar(path, [(f"{n:04}.txt", word if n == 30 else b"a dog") for n in range(200)])
    os.utime(path, (10**9, 10**9))
    return path


@pytest.mark.parametrize("field", ["text", "txt"])
def test_an_edited_tar_is_read_anew_and_refuses_an_old_state(tmp_path, field):
    def feed(word):
        recipe = recipe_of(pets(tmp_path / "a.tar", word), {"tokenizer": "bytes"}, field=field)
        return sf.Feed(recipe, collate=list)

    state = feed(b"a cat").state_dict()
    feed(b"a cat").load_state_dict(state)
    with pytest.raises(StateError, match="files were edited"):
        feed(b"a cow").load_state_dict(state)
    sample = next(iter(feed(b"a cow"))).batches[0].data[30]
    assert b"a cow" in (sample.get("txt") or bytes(sample["input_ids"][:-1].tolist()))


def test_a_tar_that_is_replaced_mid_run_is_an_error_and_one_that_is_touched_is_not(tmp_path):
    store = store_of(path := pets(tmp_path / "a.tar", b"a cat"))
    path.touch()
    assert store.read(np.array([30]))[0]["txt"] == b"a cat"
    pets(tmp_path / "new", b"a cow").replace(path)
    with pytest.raises(StoreError, match=r"a\.tar changed while it was in use"):
        store.read(np.array([30]))


@pytest.mark.parametrize("collate", [None, list])
@pytest.mark.parametrize("name", ["a.idx", "a.npy"])
def test_tokens_that_are_overwritten_mid_run_are_an_error(tmp_path, name, collate):
    def save(token):
        write_megatron(tmp_path / "a", [[token] * 2] * 4)
        np.save(tmp_path / "a.npy", np.full((4, 2), token))

    save(1)
    steps = iter(sf.Feed(recipe_of(tmp_path / name, {"samples_per_step": 1}), collate=collate))
    next(steps)
    save(2)
    with pytest.raises(StoreError, match="changed while it was in use"):
        next(steps)
