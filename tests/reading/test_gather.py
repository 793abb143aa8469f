import pickle
from functools import partial
from mmap import PAGESIZE
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stepfeed as sf
from stepfeed.errors import DataError, StoreError
from stepfeed.storage.read_ahead import page_runs
from stepfeed.stores import gather, token_reader
from stepfeed.stores.tokens import TokenShard, TokenStore, joint_reader

TYPES = ["u1", "i1", "u2", "i2", "u4", "i4", "i8"]


@st.composite
def shards(draw):
    """A shard, and its rows as plain (tokens, labels) lists."""
    dtype = np.dtype(draw(st.sampled_from(TYPES)))
    token = st.integers(max(np.iinfo(dtype).min, -99), int(np.iinfo(dtype).max)) | st.just(
        int(np.iinfo(dtype).max)
    )
    rows = draw(st.lists(st.lists(token, max_size=40), max_size=5))
    labels = rows
    if has_labels := draw(st.booleans()):
        labels = [[draw(st.sampled_from([-100, 7])) for _ in row] for row in rows]
    shard = TokenShard(
        tokens=np.array([token for row in rows for token in row], dtype),
        offsets=np.cumsum([0, *map(len, rows)]).astype(draw(st.sampled_from(["i4", "i8"]))),
        labels=np.array([x for row in labels for x in row], "i2") if has_labels else None,
    )
    return shard, list(zip(rows, labels, strict=True))


def store_over(*shards):
    return TokenStore([len(shard.offsets) - 1 for shard in shards], shards.__getitem__, "")


@given(st.lists(shards(), min_size=1, max_size=5), st.data())
def test_the_kernels_agree_with_plain_lists(made, data):
    store = store_over(*(shard for shard, _ in made))
    oracle = [row for _, rows in made for row in rows]
    spans = []
    for row in data.draw(st.lists(st.integers(0, len(oracle) - 1))) if oracle else []:
        place = st.integers(0, len(oracle[row][0]))
        spans.append((row, *sorted([data.draw(place), data.draw(place)])))
    rows, starts, stops = np.array(spans, np.int64).reshape(-1, 3).T
    room = stops - starts + 1  # a gap after each, which must stay as it is
    ids, labels = np.full((2, room.sum()), -1)

    store.copy_tokens(rows, starts, stops, room.cumsum() - room, ids, labels)

    assert ids.tolist() == [x for r, a, b in spans for x in [*oracle[r][0][a:b], -1]]
    assert labels.tolist() == [x for r, a, b in spans for x in [*oracle[r][1][a:b], -1]]
    assert store.sizes[rows].tolist() == [len(oracle[row][0]) for row in rows]
    assert [s["input_ids"].tolist() for s in store.read(rows)] == [oracle[r][0] for r in rows]
    assert store.targets(rows, starts, stops).tolist() == [
        sum(label != -100 for label in oracle[r][1][a + 1 : b]) for r, a, b in spans
    ]


def test_only_the_shards_that_are_needed_are_opened():
    opened = []

    def load(number):
        opened.append(number)
        return TokenShard(np.array([number]), np.array([0, 1]))

    store = TokenStore([1] * 1000, load, "")
    assert [s["input_ids"][0] for s in store.read(np.array([999, 3, 999]))] == [999, 3, 999]
    assert opened == [3, 999]


@given(st.lists(st.lists(shards(), max_size=3), min_size=1, max_size=4), st.sampled_from([2, 99]))
def test_a_joint_reader_agrees_with_plain_lists(made, at_once):
    stores = [store_over(*(shard for shard, _ in own)) for own in made]
    oracle = [
        (number + 1, row, *sample)
        for number, own in enumerate(made)
        for row, sample in enumerate(sample for _, samples in own for sample in samples)
    ][::-1]
    numbers, rows, stops = np.array([(n, r, len(t)) for n, r, t, _ in oracle], int).reshape(-1, 3).T
    spans = numbers.copy(), rows.copy(), np.zeros_like(stops), stops.copy()
    ids, labels = np.full((2, stops.sum()), -1)
    with mock.patch.object(token_reader, "_SHARDS_AT_ONCE", at_once):
        reader = joint_reader([None, *stores])
        for _ in range(2):  # the second time, it knows which stores have no labels
            assert reader.targets(*spans).tolist() == [
                sum(label != -100 for label in own[1:]) for *_, own in oracle
            ]
        reader.copy_tokens(*spans, stops.cumsum() - stops, ids, labels)
    assert ids.tolist() == [token for *_, tokens, _ in oracle for token in tokens]
    assert labels.tolist() == [label for *_, own in oracle for label in own]


def test_a_step_reads_all_its_token_stores_in_one_call(monkeypatch):
    def store(number):
        return store_over(TokenShard(np.full(3, number), np.array([0, 3])))

    sources = {f"{k:03}": store(k) for k in range(200)}
    feed = sf.Feed(sf.Recipe(sources=sources, samples_per_step=200), sf.Layout(600, packed=True))
    monkeypatch.setattr(gather, "copy_rows", copy_rows := mock.Mock(wraps=gather.copy_rows))
    [step] = feed
    [batch] = step.batches
    assert batch.data["input_ids"].tolist() == [batch.samples.sources.repeat(3).tolist()]
    assert (step.targets, copy_rows.call_count) == (400, 1)


def test_token_stores_share_a_step_with_other_stores_that_copy():
    class Sevens:
        fingerprint, sizes = "", np.array([2, 2])

        def __len__(self):
            return 2

        def read(self, rows):
            raise AssertionError

        def targets(self, rows, starts, stops):
            return stops - starts - 1

        def copy_tokens(self, rows, starts, stops, offsets, ids, labels):
            ids[offsets] = ids[offsets + 1] = labels[offsets + 1] = 7

    sources = {"a": Sevens(), "b": store_over(TokenShard(np.arange(4), np.array([0, 2, 4])))}
    recipe = sf.Recipe(sources=sources, samples_per_step=4, shuffle=False)
    [step] = sf.Feed(recipe, sf.Layout(8, packed=True))
    assert step.batches[0].data["input_ids"].tolist() == [[7, 7, 0, 1, 7, 7, 2, 3]]
    assert step.targets == 4


def checked_store(count, check):
    tokens, offsets = np.array([1, 2]), np.array([0, 2])
    return store_over(*(TokenShard(tokens, offsets, check=partial(check, k)) for k in range(count)))


@pytest.mark.parametrize("collate", [None, list])
def test_a_changed_file_among_a_few_is_caught_at_the_next_step(collate):
    changed = set()

    def check(number):
        if number in changed:
            raise StoreError("it changed")

    recipe = sf.Recipe(sources={"a": checked_store(2, check)}, samples_per_step=2, steps=9)
    feed = sf.Feed(recipe, collate=collate)
    next(iter(feed))
    changed.add(1)
    for _ in range(2):
        with pytest.raises(sf.StepfeedError, match="it changed"):
            next(iter(feed))


def test_many_files_are_checked_a_few_at_a_time_in_rotation():
    checked = []
    store, rows = checked_store(100, checked.append), np.arange(100)
    for _ in range(2):
        for reads in range(1, 14):
            store.read_spans(rows, rows * 0, rows * 0 + 2)
            assert len(checked) <= 8 * reads
        assert sorted(checked) == rows.tolist()
        checked.clear()


def test_a_pickled_store_does_not_use_the_addresses_of_its_original():
    tokens = np.array([1, 2, 3])
    store = store_over(TokenShard(tokens, np.array([0, 3])))
    store.read(np.array([0]))
    copy, (ids, labels) = pickle.loads(pickle.dumps(store)), np.zeros((2, 3), np.int64)
    tokens[:] = 0
    copy.copy_tokens([0], [0], [3], [0], ids, labels)
    assert ids.tolist() == [1, 2, 3]


@pytest.mark.parametrize("offsets", [[0, 4], [-1, 2], [2, 1], [2**62, 2**63 - 1], [1, -(2**63)]])
def test_a_row_outside_its_shard_is_refused(offsets):
    store = store_over(TokenShard(np.array([1, 2, 3]), np.array(offsets), name="x.arrow"))
    with pytest.raises(DataError, match=r"x\.arrow is damaged"):
        store.read(np.array([0]))


@pytest.mark.parametrize(("row", "stop", "offset"), [(1, 3, 0), (-1, 3, 0), (0, 4, 0), (0, 3, 2)])
def test_nothing_is_read_or_written_out_of_bounds(row, stop, offset):
    store = store_over(TokenShard(np.array([1, 2, 3]), np.array([0, 3])))
    with pytest.raises(DataError, match="row"):
        store.copy_tokens([row], [0], [stop], [offset], *np.zeros((2, 4), np.int64))


@given(st.lists(st.tuples(st.integers(0, 12 * PAGESIZE), st.integers(0, 3 * PAGESIZE))))
def test_reading_ahead_asks_for_the_pages_of_its_spans_and_no_others(spans):
    runs = page_runs(*np.array(spans, np.int64).reshape(-1, 2).T)
    asked = [
        page for at, size in zip(*runs, strict=True) for page in range(at, at + size, PAGESIZE)
    ]
    pages = (range(at // PAGESIZE, (at + size - 1) // PAGESIZE + 1) for at, size in spans if size)
    assert asked == [page * PAGESIZE for page in sorted(set().union(*pages))]
