"""A prepared folder as `data`."""

import io
import shutil
import tarfile

import numpy as np
import pytest
from energon.energon_kit import (
    files_of,
    keys_of,
    named,
    prepared,
    recipe_of,
    samples_named,
    samples_of,
    write_shard,
    write_yaml,
)
from feeds import assert_resumes_at_every_step
from reading.reading_kit import read_all, store_of, tokens_of

import stepfeed as sf
from stepfeed.errors import DataError, StateError, StepfeedError, StoreError
from stepfeed.formats.energon.braces import expand
from stepfeed.formats.webdataset import scanning, tar


@pytest.fixture
def folder(tmp_path):
    return prepared(tmp_path / "a")


def test_each_split_is_read_by_its_indexes_alone(folder, monkeypatch, caplog):
    monkeypatch.delattr(scanning, "_scan")
    assert keys_of(folder) == named("a", range(30))
    assert keys_of(sf.Source(str(folder), split="val")) == named("a", range(30, 40))
    assert not caplog.text
    with pytest.raises(DataError, match=r"no split 'vall'.*did you mean 'val'"):
        store_of(folder, split="vall")
    with pytest.raises(DataError, match="'test' has no shards"):
        store_of(folder, split="test")


def test_a_sample_has_its_files_and_the_mapped_names(tmp_path):
    field_map = {"image": "png,jpg", "tag": "json[tags][1]", "txt": "json[words]", "no": "json[x]"}
    folder = prepared(tmp_path / "a", field_map=field_map, subflavors={"kind": "photo"})
    for number, sample in enumerate(read_all(store_of(folder))):
        files = files_of(key := f"a{number:02}", number)
        assert sample == files | {
            "__key__": key,
            "__url__": str(folder / f"parts/{number // 10:02}.tar"),
            "__subflavors__": {"kind": "photo"},
            "image": files.get("png") or files["jpg"],
            "tag": key,
            "txt": 1 + number % 5,
        }


def test_excluded_shards_and_samples_are_left_out_and_counted(tmp_path, caplog):
    exclude = ["parts/01.tar", "parts/00.tar/a{00..01}", "parts/02.tar/a{25,29,99}"]
    folder = prepared(tmp_path / "a", exclude)
    assert keys_of(folder) == named("a", [*range(2, 10), *range(20, 25), *range(26, 29)])
    assert "1 of the 5 samples under `exclude` are not in their shards" in caplog.text
    metrics = next(iter(sf.Feed(recipe_of(folder)))).metrics
    assert (metrics["excluded_shards/s"], metrics["excluded_samples/s"]) == (1, 4)
    assert store_of(folder).origin(13).endswith("02.tar, key 'a26'")


@pytest.mark.parametrize("name", ["words", "json.words", "meta.words"])
def test_sizes_and_where_take_mapped_names(tmp_path, name):
    folder = prepared(tmp_path / "a", ["parts/01.tar/bad"])
    samples = samples_named("a", range(10, 20))
    write_shard(folder / "parts/01.tar", {"bad": {"json": b"{"}} | samples)
    assert store_of(folder, sizes=name).sizes[np.arange(30)].tolist() == [1, 2, 3, 4, 5] * 6
    where = f"{name} == 5 or caption == 'about a11'"
    assert keys_of(sf.Source(folder, where=where)) == named("a", [4, 9, 11, 14, 19, 24, 29])


def test_extra_sizes_and_buckets_take_mapped_names(tmp_path):
    folder = prepared(tmp_path / "a", field_map={"words": "json[words]", "tag": "json[tags][1]"})
    recipe = recipe_of(sf.Source(folder, extra_sizes={"words": "words"}))
    steps = sf.Feed(recipe, sf.Layout(64, packed=True, extra_limits={"words": 10}), collate=list)
    sums = [sum(s["words"] for s in batch.data) for step in steps for batch in step.batches]
    assert (max(sums), sum(sums)) == (10, 90)
    assert [len(step.batches) for step in sf.Feed(recipe_of(sf.Source(folder, bucket="tag")))] == [
        10
    ] * 3


def test_a_mapped_field_is_tokenized(tmp_path):
    expected = [list(f"about a{n:02}".encode()) for n in range(1, 30)]
    for name, field_map, keys in [
        ("1", {"image": "jpg", "caption": "txt"}, {"field": "caption"}),
        ("2", {"text": "txt"}, {}),
    ]:
        folder = prepared(tmp_path / name / "a", ["parts/00.tar/a00"], field_map=field_map)
        tokens = tokens_of(store_of(folder, tokenizer="bytes", **keys))
        assert [row[:-1] for row in tokens] == expected


def test_nothing_that_a_file_names_is_run(tmp_path, monkeypatch, caplog):
    kind = {"__module__": "sample_loader", "__class__": "Sample"}
    folder = prepared(tmp_path / "a", sample_type=kind, sample_loader="sample_loader.py:load")
    (folder / ".nv-meta/sample_loader.py").write_text("raise SystemExit('it ran')")
    monkeypatch.syspath_prepend(folder / ".nv-meta")
    assert read_all(store_of(folder))[3]["txt"] == b"about a03"
    assert "`sample_loader`" in caplog.text


@pytest.mark.parametrize("fault", ["missing", "empty", "cut", "noise", "more", "fewer", "larger"])
def test_a_bad_index_is_noticed_and_the_shard_is_scanned(folder, fault, caplog):
    store_of(folder)  # what the cache knows must not hide it
    shard, index = folder / "parts/01.tar", folder / "parts/01.tar.idx"
    numbers = {"more": [*range(10, 20), 50], "fewer": range(10, 19)}.get(fault, range(10, 20))
    samples = samples_named("a", numbers)
    if fault == "larger":
        samples["a10"]["txt"] *= 100
    write_shard(shard, samples, with_index=False)
    written = {"empty": b"", "cut": index.read_bytes()[:-8], "noise": b"\xff" * 88}
    index.write_bytes(written.get(fault, index.read_bytes()))
    if fault == "missing":
        index.unlink()
    assert keys_of(folder) == sorted(named("a", [*range(10), *numbers, *range(20, 30)]))
    assert f"01.tar is {'missing' if fault == 'missing' else 'stale'}, so 1 of 3" in caplog.text


def test_one_wrong_place_is_refused_when_read_or_indexed_and_the_advice_mends_it(folder):
    index = folder / "parts/00.tar.idx"
    places = np.fromfile(index, "<u8")
    places[2] = places[3]
    places.tofile(index)
    for use in (keys_of, lambda data: sf.index(recipe_of(data))):
        with pytest.raises(DataError, match=r"00\.tar does not match its \.tar\.idx.*delete"):
            use(folder)
    index.unlink()
    assert keys_of(folder) == named("a", range(30))


def test_a_shard_that_is_cut_gone_or_rewritten_is_named(folder):
    store, shard = store_of(folder), folder / "parts/01.tar"
    shard.write_bytes(shard.read_bytes()[:9000])
    with pytest.raises(StoreError, match=r"01\.tar changed while it was in use"):
        read_all(store)
    with pytest.raises(DataError, match=r"01\.tar is damaged"):
        store_of(folder)
    shard.unlink()
    with pytest.raises(StoreError, match=r"cannot read .*01\.tar"):
        store_of(folder)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("split_parts: [a]", "correct 'split_parts'"),
        ("split_parts: {train: [parts/00.tar]}\nexcludes: []", "correct 'excludes'"),
        ("split_parts: {train: [", "line 1: not valid YAML"),
        ("- a", "must be a mapping"),
        ("split_parts: {train: ['{0..99999999999}.tar']}", "limit of 2,000,000 names"),
    ],
)
def test_a_bad_split_file_is_named(folder, text, message):
    (folder / ".nv-meta/split.yaml").write_text(text)
    with pytest.raises(StepfeedError, match=rf"split\.yaml.*{message}"):
        store_of(folder)


def test_braces():
    assert expand(["{8..10}", "{010..8}", "{0..4..2}", "{a..c}", "x{,y}", "{z}"]) == [
        *("8", "9", "10", "010", "009", "008", "0", "2", "4", "a", "b", "c", "x", "xy", "{z}")
    ]


def test_a_run_resumes_after_a_move_or_more_shards_but_not_another_exclusion(tmp_path):
    folder = prepared(tmp_path / "a", exclude := ["parts/00.tar/a03"])
    recipe = recipe_of(folder, shuffle=True)
    assert_resumes_at_every_step(recipe)
    state = next(iter(sf.Feed(recipe))).state
    assert samples_of(recipe, workers=1) == samples_of(recipe)

    moved = shutil.move(folder, tmp_path / "b")

    def rest(train, exclude):
        content = {"split_parts": {"train": [train]}, "exclude": exclude}
        write_yaml(moved / ".nv-meta/split.yaml", content)
        feed = sf.Feed(recipe_of(moved, shuffle=True))
        feed.load_state_dict(state)
        return sum(len(step.samples) for step in feed)

    assert rest("parts/{00..02}.tar", exclude) == 19
    assert rest("parts/{00..03}.tar", exclude) == 29
    with pytest.raises(StateError, match="cannot go on"):
        rest("parts/{00..02}.tar", ["parts/00.tar/a04"])


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_the_quick_way_through_headers_agrees_with_tarfile(form):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=form) as shard:
        for size, name in enumerate(
            ["a.x", "é.x", "b" * 98 + ".x", "c" * 90 + "/" + "d" * 20 + ".x"]
        ):
            for time in (1, 1.5):
                entry = tarfile.TarInfo(name)
                entry.size, entry.mtime = 256 * size, time
                shard.addfile(entry, io.BytesIO(b"1" * entry.size))
    end = stream.tell()
    stream.seek(0)
    with tarfile.open(fileobj=stream) as shard:
        expected = [(e.name[:-2], "x", e.offset, e.offset_data, e.size) for e in shard]
    assert list(tar.members(stream, 0, end)) == expected
