import shutil
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reading.reading_kit import (
    MEGATRON_CODES,
    STORED,
    one_step,
    store_of,
    tokens_of,
    write_megatron,
)

import stepfeed as sf
from stepfeed.errors import DataError, StoreError

ROWS = [[1, 2, 3], [65535], [7, 8]]


def test_files_written_by_megatron_core():
    assert tokens_of(store_of(STORED / "megatron/plain.idx")) == ROWS
    assert tokens_of(store_of(STORED / "megatron/multimodal.idx")) == [[70000, 5, 6], [9], [4, 4]]


def test_the_writer_of_these_tests_agrees_with_megatron_core(tmp_path):
    ours = write_megatron(tmp_path / "a", ROWS)
    assert ours.read_bytes() == (STORED / "megatron/plain.idx").read_bytes()


@pytest.mark.parametrize("name", ["plain", "plain.idx", "plain.bin", "plain.*"])
def test_a_pair_goes_by_either_file_or_its_prefix(name):
    assert tokens_of(store_of(STORED / "megatron" / name)) == ROWS


@settings(max_examples=50)
@given(st.data(), st.lists(st.sampled_from(sorted(MEGATRON_CODES)), min_size=1, max_size=3))
def test_any_pairs_are_read_back(tmp_path_factory, data, dtypes):
    folder, expected = tmp_path_factory.mktemp("pairs"), []
    for number, dtype in enumerate(dtypes):
        row = st.lists(st.integers(0, int(np.iinfo(dtype).max)), max_size=9)
        first = [data.draw(row.filter(len))] * (number == 0)
        rows = first + data.draw(st.lists(row, max_size=5))
        write_megatron(folder / f"part.{number}", rows, dtype)
        expected += rows
    assert tokens_of(store_of(folder / "*.idx")) == expected


def test_no_damage_to_an_index_changes_a_sample_in_silence(tmp_path):
    index = write_megatron(tmp_path / "a", ROWS)
    whole = index.read_bytes()
    variants = [whole[:length] for length in range(len(whole))]
    for place in range(len(whole)):
        for bit in (1, 2, 128):
            variants.append(whole[:place] + bytes([whole[place] ^ bit]) + whole[place + 1 :])
    refused = 0
    for variant in variants:
        index.unlink()
        index.write_bytes(variant)
        try:
            found = tokens_of(store_of(index))
        except DataError:
            refused += 1
        else:
            assert found == ROWS
    assert refused == len(variants) - 3 * 8 * 4  # all but those in the documents' edges


@pytest.mark.parametrize(
    ("place", "patch", "message"),
    [
        (0, b"TNTIDX\0\0", "old 'lazy' format"),
        (0, b"version https://git-lfs", "not a Megatron index: it begins with b'version h'"),
        (9, struct.pack("<Q", 2), "format version 2"),
        (17, b"\7", "floating-point numbers"),
        (17, b"\4", "a.bin has 12 bytes, but a.idx describes 16"),
    ],
)
def test_a_wrong_header_is_explained(tmp_path, place, patch, message):
    index = write_megatron(tmp_path / "a", ROWS)
    with index.open("r+b") as file:
        file.seek(place)
        file.write(patch)
    with pytest.raises(DataError, match=message):
        store_of(index)


def test_missing_or_empty_files_are_explained(tmp_path):
    with pytest.raises(DataError, match="has no samples"):
        store_of(write_megatron(tmp_path / "a", []))
    (tmp_path / "a.bin").unlink()
    with pytest.raises(DataError, match=r"no a\.bin beside it"):
        store_of(tmp_path / "a.idx")


def test_a_pair_that_is_replaced_before_it_is_read_is_refused(tmp_path):
    store = store_of(write_megatron(tmp_path / "a", ROWS))
    write_megatron(tmp_path / "a", [[9], [9], [9], [9]])
    with pytest.raises(StoreError, match="changed while it was in use"):
        tokens_of(store)


def test_a_fingerprint_follows_the_content_and_not_its_place(tmp_path):
    shutil.copytree(STORED / "megatron", tmp_path / "moved")
    original = store_of(STORED / "megatron/plain").fingerprint
    assert store_of(tmp_path / "moved/plain").fingerprint == original
    assert (
        store_of(write_megatron(tmp_path / "a", [[1, 2, 3], [4], [7, 8]])).fingerprint != original
    )


def test_places_past_four_gigabytes_do_not_wrap(tmp_path):
    index, long = write_megatron(tmp_path / "a", [[0], [0], [5, 6]]), 2**31 - 1
    with index.open("r+b") as file:
        file.seek(34)
        file.write(struct.pack("<3i3q", long, long, 2, 0, 2 * long, 4 * long))
    with (tmp_path / "a.bin").open("wb") as file:  # sparse
        file.seek(4 * long)
        file.write(struct.pack("<2H", 5, 6))
    step = one_step(index, max_length=8, oversize="skip")
    assert step.batches[0].data["input_ids"].tolist() == [[5, 6]]
    for feed in ({}, {"collate": lambda samples: samples[0]}):  # neither reads a whole row
        step = one_step(index, sf.Layout(8), max_length=8, oversize="truncate", feed=feed)
        assert sorted(batch.data["input_ids"].size for batch in step.batches) == [2, 8, 8]
