from collections import namedtuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reading.reading_kit import data_of, one_step, plain, write_megatron

import stepfeed as sf
from stepfeed.errors import DataError, SettingError

PACKED = sf.Layout(16, packed=True)


def by_row(batch, field):
    """Return a padded batch's field in the order of the source's rows."""
    rows = np.argsort([sample.row for sample in batch.samples])
    return plain(batch.data[field][rows])


def test_a_packed_row_has_positions_and_boundaries_and_no_empty_segment():
    [batch] = one_step([[1, 2, 3], [4], [5, 6]], sf.Layout(6, packed=True, widths=[6])).batches
    assert plain(batch.data) == {
        "input_ids": [[1, 2, 3, 4, 5, 6]],
        "labels": [[-100, 2, 3, -100, -100, 6]],
        "position_ids": [[0, 1, 2, 0, 0, 1]],
        "cu_seq_lens_q": [0, 3, 4, 6],
        "cu_seq_lens_k": [0, 3, 4, 6],
        "max_length_q": 3,
        "max_length_k": 3,
    }
    assert {batch.data[name].dtype for name in ("input_ids", "labels", "position_ids")} == {
        np.dtype("int64")
    }
    assert batch.data["cu_seq_lens_q"].dtype == np.int32


def test_padded_rows_have_a_mask():
    [batch] = one_step([[1, 2, 3], [4, 5]], sf.Layout(8, round_to=4)).batches
    assert batch.data.keys() == {"input_ids", "labels", "attention_mask"}
    assert by_row(batch, "input_ids") == [[1, 2, 3, 0], [4, 5, 0, 0]]
    assert by_row(batch, "labels") == [[-100, 2, 3, -100], [-100, 5, -100, -100]]
    assert by_row(batch, "attention_mask") == [[1, 1, 1, 0], [1, 1, 0, 0]]


@pytest.mark.parametrize("layout", [sf.Layout(16), PACKED])
def test_lengths_3_and_2_have_3_targets(layout):
    step = one_step([[1, 2, 3], [4, 5]], layout)
    assert step.targets == 3 == sum((b.data["labels"] != -100).sum() for b in step.batches)


def test_padding_at_the_end_of_a_row_has_no_position_past_the_longest_sample():
    [data] = data_of(one_step([[1, 2, 3]], sf.Layout(8, packed=True, widths=[8])))
    assert data["position_ids"] == [[0, 1, 2, 0, 1, 2, 0, 1]]
    assert data["cu_seq_lens_q"] == [0, 3, 6, 8]
    assert data["labels"] == [[-100, 2, 3] + [-100] * 5]


def plain_collate(rows, layout, shape):
    """The oracle: input_ids, labels, and the mask or the positions of the samples' rooms."""
    ids, labels, marks = [], [], []
    for row in rows:
        room = -(-len(row) // layout.round_to) * layout.round_to if layout.packed else shape[1]
        ids += row + [0] * (room - len(row))
        labels += [-100, *row[1:]] + [-100] * (room - len(row))
        marks += range(room) if layout.packed else [1] * len(row) + [0] * (room - len(row))
    spare = shape[0] * shape[1] - len(ids)
    return ids + [0] * spare, labels + [-100] * spare, marks + [0] * spare * (not layout.packed)


@settings(max_examples=60)
@given(
    rows=st.lists(st.lists(st.integers(1, 999), min_size=1, max_size=12), min_size=1, max_size=12),
    layout=st.builds(
        sf.Layout,
        st.sampled_from([24, 48]),
        packed=st.booleans(),
        round_to=st.sampled_from([1, 4]),
        widths=st.sampled_from([None, [24], [8, 16]]),
    ),
    in_place=st.booleans(),
    ranks=st.integers(1, 3),
)
def test_batches_agree_with_a_plain_collate(tmp_path_factory, rows, layout, in_place, ranks):
    source = write_megatron(tmp_path_factory.mktemp("m") / "a", rows) if in_place else rows
    step = one_step(source, layout, feed={"dp_rank": ranks - 1, "dp_size": ranks})
    for batch in step.batches:
        data, shape = batch.data, batch.data["input_ids"].shape
        assert shape[0] * shape[1] <= layout.max_tokens
        if batch.filler:
            held = [token for token in data["input_ids"].ravel().tolist() if token]
            assert held in rows
            continue
        ids, labels, marks = plain_collate([rows[s.row] for s in batch.samples], layout, shape)
        assert data["input_ids"].ravel().tolist() == ids
        assert data["labels"].ravel().tolist() == labels
        if layout.packed:
            positions, edges = data["position_ids"][0], data["cu_seq_lens_q"]
            assert positions[: len(marks)].tolist() == marks
            assert edges.tolist() == [*np.flatnonzero(positions == 0), shape[1]]
            assert data["max_length_q"] == np.diff(edges).max()
        else:
            assert data["attention_mask"].ravel().tolist() == marks


@pytest.mark.parametrize(
    ("packed", "shapes"), [(True, {(1, 32), (1, 64)}), (False, {(2, 32), (1, 64)})]
)
def test_widths_bound_the_shapes_of_a_long_run(tmp_path, packed, shapes):
    rows = [[1] * length for length in np.random.default_rng(0).integers(1, 65, 500)]
    source = write_megatron(tmp_path / "a", rows)
    recipe = sf.Recipe(sources={"s": source}, steps=1000, tokens_per_step=150)
    feed = sf.Feed(recipe, sf.Layout(64, packed=packed, widths=[32, 64]))
    assert {batch.data["input_ids"].shape for step in feed for batch in step.batches} == shapes


def test_memory_is_used_again_only_when_no_view_of_it_is_left(tmp_path):
    source = write_megatron(tmp_path / "a", [[row] * 30_000 for row in range(12)])
    recipe = sf.Recipe(sources={"s": source}, samples_per_step=1, shuffle=False)
    kept, addresses = [], set()
    for step in sf.Feed(recipe, sf.Layout(30_000, packed=True)):
        addresses.add(step.batches[0].data["input_ids"].ctypes.data)
        if step.index % 4 == 0:
            kept.append(step.batches[0].data["labels"][0, 5:7])
    assert plain(kept) == [[0, 0], [4, 4], [8, 8]]
    assert len(addresses) <= 6


def test_labels_and_masks_of_a_sample_are_kept_and_counted():
    samples = [
        {"input_ids": [1, 2, 3], "labels": [-100, -100, 3]},
        {"input_ids": [4, 5, 6], "loss_mask": [1, 1, 0]},
        {"input_ids": [7, 8, 0], "attention_mask": [1, 1, 0]},
    ]
    step = one_step(samples, PACKED)
    assert data_of(step)[0]["labels"] == [[-100, -100, 3, -100, 5, -100, -100, 8]]
    assert "attention_mask" not in step.batches[0].data  # it would let samples see each other
    assert step.targets == 3


def test_other_numeric_fields_come_along():
    samples = [
        {"input_ids": [1, 2, 3], "gain": [0.5, 1, 2], "log_p": [-1, -2], "score": 1, "id": "a"},
        {"input_ids": [4, 5], "gain": [3.0, 4.0], "log_p": [-3], "score": 0, "id": "b"},
    ]
    [data] = data_of(one_step(samples, PACKED))
    assert data["gain"] == [[0.5, 1, 2, 3, 4]]
    assert data["log_p"] == [[-1, -2, 0, -3, 0]]
    assert data["score"] == [1, 0]
    assert "id" not in data


def test_a_class_is_one_target_and_spare_rows_have_none():
    samples = [{"input_ids": [1, 2], "labels": 4}, {"input_ids": [3, 4], "labels": 4}]
    step = one_step(samples, sf.Layout(12, widths=[4]))
    assert data_of(step)[0]["labels"] == [4, 4, -100]
    assert step.targets == 2


def test_pieces_of_a_split_sample_have_every_per_token_field_cut():
    sample = {
        "input_ids": [1, 2, 3, 4, 5],
        "labels": [-100, -100, -100, 4, 5],
        "t": [9, 8, 7, 6, 5],
    }
    step = one_step([sample], PACKED, max_length=3, oversize="split")
    [data] = data_of(step)
    assert data["input_ids"] == [[1, 2, 3, 3, 4, 5]]
    assert data["labels"] == [[-100, -100, -100, -100, 4, 5]]
    assert data["t"] == [[9, 8, 7, 7, 6, 5]]
    assert step.targets == 2


def test_dicts_and_tuples_of_arrays_are_stacked():
    dicts = [{"x": np.full(2, k / 2), "meta": {"y": k}, "name": str(k)} for k in range(2)]
    [batch] = one_step(dicts).batches
    assert batch.data["x"].shape == (2, 2)
    assert plain(batch.data) == {
        "x": [[0, 0], [0.5, 0.5]],
        "meta": {"y": [0, 1]},
        "name": ["0", "1"],
    }
    pair = namedtuple("Pair", "x y")
    [batch] = one_step([pair(np.zeros(3), k) for k in range(2)]).batches
    assert (batch.data.x.shape, batch.data.y.tolist()) == ((2, 3), [0, 1])


def test_a_row_of_whole_numbers_among_floats_is_not_taken_for_tokens():
    assert data_of(one_step([[0.5, 1], [2, 3]], sf.Layout(1))) == [[[0.5, 1]], [[2, 3]]]


def test_arrays_of_different_shapes_stay_a_list():
    [batch] = one_step([{"x": np.zeros(2)}, {"x": np.zeros(3)}]).batches
    assert [len(x) for x in batch.data["x"]] == [2, 3]


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([{"input_ids": [1, 2], "labels": [1]}], "row 0 has 2 tokens, but labels of shape"),
        (
            sf.Source([{"input_ids": [0, 2], "attention_mask": [0, 1]}], sizes=[2]),
            "row 0 has padding before",
        ),
        ([{"input_ids": [1, 2], "t": [0, 1]}, {"input_ids": [1, 2]}], "row 1 has not"),
        ([np.array([2**63], np.uint64)], "not a list of 64-bit integers"),
        ([[2**70]], "row 0: the tokens are .*, not a list of 64-bit"),
        (sf.Source([[1, 2], [3, 4]], sizes=[2, 1]), "row 1 has 2 tokens, but its size is given"),
    ],
)
def test_a_sample_that_cannot_be_laid_out_is_named(samples, message):
    with pytest.raises(DataError, match=message):
        one_step(samples, PACKED)


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_tokens_and_other_samples_do_not_share_a_batch(names):
    sources = dict(zip(names, [[[1]], [{"x": 0.5}]], strict=True))
    with pytest.raises(DataError, match=r"is tokens and .* is not"):
        list(sf.Feed(sf.Recipe(sources=sources, samples_per_step=2), PACKED))


def test_a_sample_that_cannot_be_cut_is_named():
    with pytest.raises(DataError, match="row 0 cannot be cut"):
        one_step(sf.Source([{"atoms": 9}], sizes="atoms"), max_length=4, oversize="truncate")


def test_a_collate_gets_cut_samples(tmp_path):
    source = write_megatron(tmp_path / "a", [[1, 2, 3, 4]])
    step = one_step(source, max_length=3, oversize="truncate", feed={"collate": list})
    assert data_of(step) == [[{"input_ids": [1, 2, 3]}]]


def test_each_source_may_have_its_own_collate():
    sources = {"a": ["x", "y"], "b": [[1], [2]]}
    recipe = sf.Recipe(sources=sources, samples_per_step=2, shuffle=False, blend={"per": "step"})
    steps = {s.source: data_of(s) for s in sf.Feed(recipe, PACKED, collate={"a": "".join})}
    assert steps["a"] == ["xy"]
    assert steps["b"][0]["input_ids"] == [[1, 2]]
    with pytest.raises(SettingError, match="'aa', which is no source"):
        sf.Feed(recipe, PACKED, collate={"aa": list})
    with pytest.raises(SettingError, match='per="step"'):
        list(sf.Feed(sf.Recipe(sources=sources, samples_per_step=4), PACKED, collate={"a": list}))
