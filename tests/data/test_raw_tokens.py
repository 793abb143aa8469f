import struct

import numpy as np
import pytest
from corpora import write
from data.containers import batch_of
from hypothesis import given, settings
from hypothesis import strategies as st
from reading.reading_kit import store_of, tokens_of

import stepfeed as sf
from stepfeed.formats import raw_tokens

TOKENS = np.array([40, 41, 0, 42, 0, 43], "<u2")
DOCUMENTS = [[40, 41, 0], [42, 0], [43]]


def llm_c(tokens, magic, version):
    return struct.pack("<3i", magic, version, len(tokens)).ljust(1024, b"\0") + tokens.tobytes()


@pytest.mark.parametrize("name", ["a.bin", "a.npy", "a.ds", "a.tokens", "a"])
@pytest.mark.parametrize("dtype", ["<u2", "<u4"])
def test_raw_tokens_are_never_text_and_the_advice_reads_them(tmp_path, name, dtype):
    tokens = (np.arange(4000) % 90 + 33).astype(dtype)  # as text in UTF-16 or UTF-32 would be
    path = write(tmp_path / name, tokens.tobytes())
    with pytest.raises(sf.StepfeedError, match=r"set `dtype` .* and `eos`"):
        store_of(path, tokenizer="bytes")
    documents = tokens_of(store_of(path, dtype=np.dtype(dtype), eos=122))
    assert documents == [*[list(range(33, 123))] * 44, list(range(33, 73))]


def test_a_header_gives_the_type(tmp_path):
    np.save(tmp_path / "a.npy", TOKENS.astype("i8"))
    write(tmp_path / "b.bin", llm_c(TOKENS, 20240520, 1))
    write(tmp_path / "c.bin", llm_c(TOKENS.astype("<u4"), 20240801, 7))
    store = store_of(tmp_path / "*", eos=0)
    assert tokens_of(store) == DOCUMENTS * 3
    assert store.origin(4) == f"{tmp_path}/b.bin, document 1"
    assert tokens_of(store_of(tmp_path / "*")) == [TOKENS.tolist()] * 3


def test_the_rows_of_a_table_are_its_samples(tmp_path):
    np.save(tmp_path / "a.npy", table := TOKENS.reshape(2, 3))
    assert batch_of(tmp_path / "a.npy") == batch_of(table)


@settings(max_examples=40)
@given(st.lists(st.lists(st.integers(0, 2), max_size=9), min_size=1, max_size=3), st.integers(1, 5))
def test_any_files_are_cut_after_each_eos(tmp_path_factory, files, tokens_a_read):
    folder, expected = tmp_path_factory.mktemp("raw"), []
    for number, tokens in enumerate([[1, 0], *files]):
        write(folder / f"{number}.bin", bytes(tokens))
        *ended, rest = bytes(tokens).split(b"\0")
        expected += [[*each, 0] for each in ended] + [list(rest)] * bool(rest)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(raw_tokens, "_TOKENS_A_READ", tokens_a_read)
        assert tokens_of(store_of(folder, dtype="uint8", eos=0)) == expected


@pytest.mark.parametrize(
    ("array", "keys", "message"),
    [
        (TOKENS, {"eos": 9}, "the token 9 is nowhere"),
        (TOKENS, {"dtype": "uint32"}, "holds uint16, and not uint32"),
        (TOKENS, {"dtype": "unit16"}, "did you mean 'uint16'"),
        (TOKENS, {"keep": ["gain"]}, "cannot keep 'gain'"),
        (TOKENS.reshape(2, 3), {"eos": 0}, "remove `eos`"),
        (TOKENS / 2, {}, "and not tokens"),
        (np.array([[1], None], object), {}, "and not tokens"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, array, keys, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(sf.StepfeedError, match=message):
        store_of(tmp_path / "a.npy", **keys)


def test_a_size_that_does_not_fit_is_refused(tmp_path):
    for content in (TOKENS.tobytes()[:-1], llm_c(TOKENS, 20240520, 1)[:-2]):
        with pytest.raises(sf.StepfeedError, match="do not fit"):
            store_of(write(tmp_path / "a.bin", content), dtype="uint16")


@pytest.mark.parametrize(("saved", "given"), [("u2", "int16"), ("u2", "uint32"), ("u4", "uint16")])
def test_a_wrong_type_is_refused(tmp_path, saved, given):
    path = write(tmp_path / "a.bin", np.arange(0, 50_000, 100).astype(saved).tobytes())
    with pytest.raises(sf.StepfeedError, match="cannot be right: check `dtype`"):
        store_of(path, dtype=given)


def test_a_flat_array_is_warned_of(caplog):
    assert len(store_of(TOKENS)) == 6
    assert "`dtype` and `eos`" in caplog.text
    with pytest.raises(sf.StepfeedError, match="`eos` does not apply"):
        store_of(TOKENS, eos=0)


def write_ds(path, documents, dtype="<u2"):
    write(
        path.with_suffix(".ds.index"), np.cumsum(list(map(len, documents)), dtype="<u8").tobytes()
    )
    write(path.with_suffix(".ds.metadata"), b"gpt2|2\n6\n6.00 T")
    return write(path, np.array([token for each in documents for token in each], dtype).tobytes())


def test_datatroves_index_gives_the_documents_and_the_type(tmp_path):
    others = [[70_000, 0, 1], [2]]  # the index counts, and not where an `eos` stands
    write_ds(tmp_path / "0.ds", DOCUMENTS)
    write_ds(tmp_path / "1.ds", [])
    write_ds(tmp_path / "2.ds", others, "<u4")
    write(tmp_path / "0.ds.loss", b"\1" * 6)
    for data in (tmp_path, tmp_path / "*", tmp_path / "*.ds"):
        assert tokens_of(store_of(data)) == DOCUMENTS + others
    store = store_of(tmp_path / "2.ds", dtype="uint32", eos=0)
    assert tokens_of(store) == others
    for keys, message in [({"eos": 9}, "is nowhere"), ({"dtype": "uint16"}, "holds uint32")]:
        with pytest.raises(sf.StepfeedError, match=message):
            store_of(tmp_path / "2.ds", **keys)
    write_ds(tmp_path / "2.ds", [[70_000], [0, 1, 2]], "<u4")
    assert store_of(tmp_path / "2.ds", dtype="uint32", eos=0).fingerprint != store.fingerprint


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.ds", TOKENS[:-1].tobytes(), "describes 6 tokens"),
        ("a.ds.index", struct.pack("<2Q", 3, 5), "describes 5 tokens"),
        ("a.ds.index", struct.pack("<3Q", 5, 3, 6), "do not end in order"),
        ("a.ds.loss", b"\1\0\1\1\1\1", "masks some tokens"),
    ],
)
def test_datatroves_files_must_agree(tmp_path, name, content, message):
    path = write_ds(tmp_path / "a.ds", DOCUMENTS)
    write(tmp_path / name, content)
    with pytest.raises(sf.StepfeedError, match=message):
        store_of(path)
