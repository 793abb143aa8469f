import pickle
from mmap import PAGESIZE

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepfeed.errors import DataError
from stepfeed.storage.read_ahead import page_runs
from stepfeed.stores.tokens import TokenShard, TokenStore

TYPES = ["u1", "i1", "u2", "i2", "u4", "i4", "i8"]


@st.composite
def shards(draw):
    """A shard, and its rows as plain (tokens, labels) lists."""
    dtype = np.dtype(draw(st.sampled_from(TYPES)))
    token = st.integers(0, int(np.iinfo(dtype).max)) | st.just(int(np.iinfo(dtype).max))
    rows = draw(st.lists(st.lists(token, max_size=20), max_size=5))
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


def test_shards_are_closed_when_too_many_are_open():
    store = store_over(*(TokenShard(np.array([k]), np.array([0, 1])) for k in range(10)))
    store.most_open_shards = 3
    for row in [*range(10), *range(10)]:
        assert store.read(np.array([row]))[0]["input_ids"].tolist() == [row]
        assert len(store._open.shards) <= 4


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
