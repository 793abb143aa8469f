import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reading.reading_kit import STORED, one_step, read_all, store_of, tokens_of, write_tar

import stepfeed as sf
from stepfeed.errors import DataError, StoreError
from stepfeed.formats.webdataset import scanning as webdataset

SHARD = STORED / "webdataset/shard.tar"
FILES = [("a.txt", b"one"), ("a.cls", b"1"), ("b.txt", b"two"), ("b.cls", b"2")]
SAMPLES = [
    {"__key__": "a", "txt": b"one", "cls": b"1"},
    {"__key__": "b", "txt": b"two", "cls": b"2"},
]


def samples_of(data):
    return [{k: v for k, v in s.items() if k != "__url__"} for s in read_all(store_of(data))]


def entry(name, kind):
    made = tarfile.TarInfo(name)
    made.type, made.linkname = kind, "a.txt"
    return made


def test_a_shard_written_by_webdataset():
    first, second = read_all(store_of(SHARD))
    assert first == {
        "__key__": "a/0001",
        "__url__": str(SHARD),
        "cls": b"3",
        "json": b'{"frames": 12}',
        "txt": b"first",
    }
    assert (second["txt"], second["left.bin"]) == (b"second", b"\0\1")


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [(None, [1, 1]), ("json.frames", [12, 5]), ("cls", [3, 0]), (lambda s: len(s["txt"]), [5, 6])],
)
def test_sizes_come_from_metadata_or_a_function(sizes, expected):
    assert [sample.stop for sample in one_step(sf.Source(SHARD, sizes=sizes)).samples] == expected


def test_a_missing_field_names_the_sample_and_lists_the_others():
    with pytest.raises(DataError, match=r"key 'a/0001'.*no field 'json.size'.*'json.frames'"):
        one_step(sf.Source(SHARD, sizes="json.size"))


def test_metadata_that_is_not_json_is_named(tmp_path):
    shard = write_tar(tmp_path / "a.tar", [("a.json", b'{"n": 1}'), ("b.json", b'{"n": 1,}')])
    with pytest.raises(DataError, match=r"row 1 .*key 'b'.*'json' is not valid JSON"):
        one_step(sf.Source(shard, sizes="json.n"))


def test_shards_are_still_found_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(SHARD.parent)
    store = store_of(SHARD.name)
    monkeypatch.chdir(tmp_path)
    assert len(read_all(store)) == 2


def test_a_field_is_tokenized():
    store = store_of(SHARD, field="txt", tokenizer="bytes")
    assert tokens_of(store) == [[*b"first", 256], [*b"second", 256]]


keys = st.builds(
    "{}{}".format,
    st.sampled_from(["", "./", "v1.2/", "é漢/", "deep/" * 30]),
    st.text("ab_ 7é", min_size=1, max_size=5).map("k{}".format),
)
contents = st.binary(max_size=20) | st.sampled_from([bytes(512), bytes(1536), b"x" * 513])
files = st.dictionaries(st.sampled_from(["jpg", "json", "seg.png"]), contents, min_size=1)


@settings(max_examples=50)
@given(
    st.lists(st.dictionaries(keys, files, min_size=1, max_size=4), min_size=1, max_size=3),
    st.sampled_from([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
)
def test_any_shards_are_read_back(tmp_path_factory, shards, tar_format):
    folder = tmp_path_factory.mktemp("shards")
    for number, shard in enumerate(shards):
        named = [(f"{key}.{end}", data) for key in shard for end, data in shard[key].items()]
        write_tar(folder / f"{number}.tar", named, format=tar_format)
    expected = [{"__key__": key, **shard[key]} for shard in shards for key in shard]
    assert samples_of(folder / "*.tar") == expected


def test_what_archivers_add_is_passed_over(tmp_path):
    extras = [("README", b""), ("._a.cls", b""), ("x/.DS_Store", b""), ("__meta__/a.txt", b"")]
    mixed = [entry("v1.0", tarfile.DIRTYPE), FILES[0], *extras, ("a.CLS", b"1"), *FILES[2:]]
    assert samples_of(write_tar(tmp_path / "a.tar", mixed)) == SAMPLES


def test_joined_archives_are_read_to_the_end(tmp_path):
    halves = [write_tar(tmp_path / "half", half).read_bytes() for half in (FILES[:2], FILES[2:])]
    (tmp_path / "a.tar").write_bytes(b"".join(halves))
    assert samples_of(tmp_path / "a.tar") == SAMPLES


@pytest.mark.parametrize(
    ("named", "message"),
    [
        (FILES[::2] + FILES[1::2], "files of sample 'a' are not next to each other"),
        (FILES[:1] + FILES, "a file of sample 'a' twice"),
        ([*FILES, entry("c.txt", tarfile.LNKTYPE)], "'c.txt' is a link"),
        ([*FILES, entry("c.txt", tarfile.SYMTYPE)], "'c.txt' is a link"),
        ([("README", b"")], "holds no samples"),
    ],
)
def test_a_shard_that_would_give_broken_samples_is_refused(tmp_path, named, message):
    with pytest.raises(DataError, match=message):
        store_of(write_tar(tmp_path / "a.tar", named))


@pytest.mark.parametrize("compression", ["gz", "bz2", "xz"])
def test_a_compressed_shard_is_refused(tmp_path, compression):
    with pytest.raises(DataError, match="decompress it"):
        store_of(write_tar(tmp_path / f"a.tar.{compression}", FILES, f"w:{compression}"))


def test_a_cut_or_a_damaged_header_is_never_taken_for_the_end(tmp_path):
    whole = write_tar(tmp_path / "whole", FILES).read_bytes()
    variants = [whole[:length] for length in range(0, 8 * 512 + 257, 256)]
    variants += [whole[:place] + b"?" + whole[place + 1 :] for place in range(0, 4096, 1024)]
    variants += [whole[:1024] + bytes(512) + whole[1536:]]
    for number, variant in enumerate(variants):
        (path := tmp_path / f"{number}.tar").write_bytes(variant)
        with pytest.raises(DataError, match=f"{number}.tar is damaged"):
            store_of(path)


def test_only_a_changed_shard_is_scanned_again(tmp_path, monkeypatch):
    scanned, scan = [], webdataset._scan
    monkeypatch.setattr(webdataset, "_scan", lambda path: scanned.append(path.name) or scan(path))
    for name in "abc":
        write_tar(tmp_path / f"{name}.tar", [*FILES, ("b.name", name.encode())])
    before = store_of(tmp_path / "*.tar")
    write_tar(tmp_path / "b.tar", [("c.txt", bytes(20_000))])
    assert [sample["__key__"] for sample in samples_of(tmp_path / "*.tar")] == [*"abcab"]
    assert scanned == ["a.tar", "b.tar", "c.tar", "b.tar"]
    assert store_of(tmp_path / "*.tar").fingerprint != before.fingerprint
    with pytest.raises(StoreError, match=r"b\.tar changed while it was in use"):
        read_all(before)


def test_moved_shards_indexed_on_any_executor_are_the_same_data(tmp_path, monkeypatch):
    def opened(name, executor=None):
        paths = [shutil.copy(SHARD, tmp_path / f"{name}{k}.tar") for k in range(2)]
        return store_of(paths, executor=executor)

    expected = opened("alone").fingerprint
    with ThreadPoolExecutor() as threads:
        assert opened("threads", threads).fingerprint == expected
    monkeypatch.setattr(webdataset, "_BYTES_WORTH_PROCESSES", 0)
    assert opened("processes").fingerprint == expected
