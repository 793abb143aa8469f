import numpy as np
import pytest
import torch
from batching.plan_checks import steps
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

import stepfeed as sf

IDS = np.array([[0, 0, 11, 12, 0], [21, 22, 23, 0, 0]])
BATCH = {"input_ids": IDS, "attention_mask": (IDS > 0).astype(np.int64)}


def only_micro_batch(lengths=(2, 3), **settings):
    (micro,) = sf.plan_step(lengths, sf.Layout(12, **settings))[0]
    return micro


def mask_for(lengths, width, padding, rng):
    mask = np.zeros((len(lengths), width), bool)
    for row, length in zip(mask, lengths, strict=True):
        start = {"right": 0, "left": width - length}.get(padding, rng.integers(width - length + 1))
        row[start : start + length] = True
        if padding == "holes":
            rng.shuffle(row)
    return mask


@settings(max_examples=200)
@given(steps(most=8), st.sampled_from(["left", "right", "both", "holes"]), st.booleans())
def test_take_lays_tokens_out_and_put_back_undoes_it(step, padding, as_torch):
    lengths, layout, _ = step
    width = max([*lengths, 10]) + 2
    mask = mask_for(lengths, width, padding, np.random.default_rng(0))
    ids = np.arange(1, mask.size + 1).reshape(mask.shape) * mask
    predicted = (ids * (mask.cumsum(axis=1) > 1))[:, 1:]
    batch = {
        "input_ids": ids,
        "attention_mask": mask,
        "next": predicted,
        "row": np.arange(len(ids)),
    }
    convert = torch.from_numpy if as_torch else np.array
    batch = {name: convert(value) for name, value in batch.items()}
    back = {name: convert(np.zeros_like(batch[name].tolist())) for name in ("input_ids", "next")}

    for micro in (micro for rank in sf.plan_step(*step) for micro in rank):
        if micro.rows > 1000:  # a fixed shape under a huge budget
            return
        taken = sf.take(batch, micro)
        expected = np.zeros(micro.rows * micro.width, np.int64)
        for member, offset in zip(micro.members, micro.offsets, strict=True):
            expected[offset : offset + lengths[member]] = ids[member, mask[member]]
        expected = expected.reshape(micro.rows, micro.width)
        assert type(taken["input_ids"]) is type(batch["input_ids"])
        assert taken["input_ids"].tolist() == expected.tolist()
        assert taken["row"].tolist()[: len(micro.members)] == micro.members.tolist()
        assert layout.packed or taken["attention_mask"].tolist() == (expected > 0).tolist()
        shifted = np.asarray(taken["next"])
        assert ((shifted == expected[:, 1:]) | (shifted == 0)).all()
        for name, into in back.items():
            rows = sf.put_back(taken[name], batch, micro)
            assert rows.tolist() == batch[name][micro.indices].tolist()
            assert sf.put_back(taken[name], batch, micro, into=into) is into
    assert all(into.tolist() == batch[name].tolist() for name, into in back.items())


def test_a_packed_row():
    taken = sf.take({**BATCH, "labels": IDS.astype(np.uint16)}, only_micro_batch(packed=True))
    assert {name: np.asarray(value).tolist() for name, value in taken.items()} == {
        "input_ids": [[11, 12, 21, 22, 23]],
        "labels": [[-100, 12, -100, 22, 23]],
        "position_ids": [[0, 1, 0, 1, 2]],
        "cu_seq_lens_q": [0, 2, 5],
        "cu_seq_lens_k": [0, 2, 5],
        "max_length_q": 3,
        "max_length_k": 3,
    }
    assert taken["cu_seq_lens_q"].dtype == np.int32


def test_packing_leaves_no_attention_mask_and_no_empty_positions():
    batch = {**BATCH, "real": IDS > 0, "position_ids": None}
    taken = sf.take(batch, only_micro_batch(packed=True), mask="real")
    assert not {"real", "attention_mask"} & taken.keys()
    assert taken["position_ids"].tolist() == [[0, 1, 0, 1, 2]]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (torch.tensor(IDS, dtype=torch.uint8), [-100] * 4),
        (torch.tensor([True, False]), -100),
        (np.array(["cat", "dog"]), ""),
    ],
)
def test_labels_whose_type_cannot_hold_the_ignored_label(labels, expected):
    taken = sf.take({**BATCH, "labels": labels}, only_micro_batch(widths=[4]))
    assert taken["labels"].tolist()[2] == expected


def test_a_fixed_shape_has_spare_rows_and_pad_values():
    batch = {**BATCH, "labels": IDS, "reward": np.array([0.5, 2])}
    taken = sf.take(batch, only_micro_batch(widths=[4]), pad_values={"input_ids": 9})
    assert taken["input_ids"].tolist() == [[11, 12, 9, 9], [21, 22, 23, 9], [9, 9, 9, 9]]
    assert taken["labels"][0].tolist() == [11, 12, -100, -100]
    assert taken["reward"].tolist() == [0.5, 2, 0]


@pytest.mark.parametrize("axis", [0, 1])
def test_position_ids_with_an_extra_axis(axis):
    positions = np.stack([IDS, IDS + 100, IDS + 200], axis)
    taken = sf.take({**BATCH, "position_ids": positions}, only_micro_batch(packed=True))
    assert taken["position_ids"].shape == [(3, 1, 5), (1, 3, 5)][axis]
    assert taken["position_ids"].reshape(3, 5)[1].tolist() == [111, 112, 121, 122, 123]


def test_given_positions_count_on_through_alignment():
    batch = {**BATCH, "position_ids": np.maximum(BATCH["attention_mask"].cumsum(1) - 1, 0)}
    taken = sf.take(batch, only_micro_batch(packed=True, round_to=4))
    assert taken["position_ids"].tolist() == [[0, 1, 2, 3, 0, 1, 2, 3]]


def test_positions_that_would_join_two_samples_are_refused():
    batch = {"attention_mask": np.array([[1, 1, 0, 0, 0], [0, 0, 1, 1, 1]])}
    with pytest.raises(sf.StepfeedError, match="position_ids run on"):
        sf.take(
            {**batch, "position_ids": np.tile(np.arange(5), (2, 1))}, only_micro_batch(packed=True)
        )


@pytest.mark.parametrize("packed", [False, True])
def test_gradients_flow_both_ways(packed):
    embeddings = torch.ones(2, 5, 7, requires_grad=True)
    batch = {"attention_mask": torch.tensor(IDS > 0), "embeddings": embeddings}
    micro = only_micro_batch(packed=packed)
    output = 3 * sf.take(batch, micro)["embeddings"]
    sf.put_back(output, batch, micro, into=torch.zeros(2, 5, 7)).sum().backward()
    assert embeddings.grad[..., 0].tolist() == (3 * (IDS > 0)).tolist()


def test_lists_are_picked_and_metadata_is_copied():
    history = torch.ones((), requires_grad=True) * 2
    meta = {"stops": [1, 2], "scale": history}
    others = {"text": ["a", "b"], "uid": np.array(["x", None]), "meta": meta, "eos": [7], "t": 0.7}
    first, second = (sf.take({**BATCH, **others}, m) for m in sf.plan_step([2, 3], sf.Layout(3))[0])
    second["meta"]["stops"].append(3)
    second["meta"]["scale"] += 1
    second["eos"].clear()
    assert (first["text"], first["uid"].tolist(), first["t"]) == (["b"], [None], 0.7)
    assert (first["meta"], first["eos"]) == ({"stops": [1, 2], "scale": 2}, [7])
    assert (meta, others["eos"]) == ({"stops": [1, 2], "scale": 2}, [7])
    assert sf.take({**BATCH, "scales": [history]}, only_micro_batch())["scales"][0].requires_grad


def test_a_tensordict():
    batch = TensorDict({**BATCH, "old": {"values": IDS * 2}}, batch_size=[2])
    batch["text"] = ["a", "b"]
    batch.set_non_tensor("temperature", 0.7)
    taken = sf.take(batch, sf.plan_step([2, 3], sf.Layout(3))[0][1])
    assert taken["input_ids"].tolist() == [[11, 12]]
    assert taken["old"]["values"].tolist() == [[22, 24]]
    assert (list(taken["text"]), taken["temperature"]) == (["a"], 0.7)


def test_a_batch_without_a_mask():
    micro = only_micro_batch()
    assert sf.take({"input_ids": np.array([[1, 2, 9, 9], [3, 4, 5, 9]])}, micro)[
        "input_ids"
    ].shape == (2, 3)
    assert sf.take({"atoms": np.ones((2, 8, 3))}, micro, axes={"atoms": "sample token"})[
        "atoms"
    ].shape == (2, 3, 3)
    assert sf.take({"text": ["a", "b"], "y": np.ones(2)}, micro)["text"] == ["a", "b"]
    assert sf.take({"real": IDS > 0, "x": IDS}, micro, mask="real")["x"][0].tolist() == [11, 12, 0]


@pytest.mark.parametrize(
    ("shape", "axes", "result"),
    [
        ((2, 5, 5), "sample token", (2, 3, 5)),
        ((2, 4, 5), "sample _ token", (2, 4, 3)),
        ((2, 2, 5), "_ sample token", (2, 2, 3)),
        ((7, 5), "metadata", (7, 5)),
    ],
)
def test_an_unclear_shape_is_asked_about(shape, axes, result):
    batch, micro = {**BATCH, "x": np.ones(shape)}, only_micro_batch()
    with pytest.raises(sf.StepfeedError, match=f"axes={{'x': '{axes}'}}"):
        sf.take(batch, micro)
    assert sf.take(batch, micro, axes={"x": axes})["x"].shape == result


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        ([IDS], {}, "must be a dict"),
        ({"input_ids": IDS}, {}, "add a mask"),
        ({"x": IDS}, {}, "ambiguous"),
        ({"x": [1, 2], "y": [1]}, {}, "size is unclear"),
        ({"attention_mask": np.ones((2, 5))}, {}, "sample 0 has 5 tokens in the batch"),
        ({"attention_mask": np.ones((1, 2))}, {}, "pass the whole batch"),
        ({"attention_mask": np.ones((2, 5, 5))}, {}, r"shape \(samples, width\)"),
        ({**BATCH, "more": {"x": IDS}}, {}, "a dict of arrays"),
        ({**BATCH, "attention_mask": (IDS > 0).tolist()}, {}, "make it an array"),
        (BATCH, {"pad_values": 0}, "pad_values must be a dict"),
        (BATCH, {"mask": "atention_mask"}, "did you mean 'attention_mask'"),
        (BATCH, {"axes": {"input_id": "sample"}}, "did you mean 'input_ids'"),
        (BATCH, {"axes": {"input_ids": "batch seq"}}, "name the first axes"),
        (BATCH, {"axes": {"input_ids": "token sample"}}, "does not fit"),
    ],
)
def test_bad_batches(batch, options, message):
    with pytest.raises(sf.StepfeedError, match=message):
        sf.take(batch, only_micro_batch(), **options)


@pytest.mark.parametrize(
    "output", [np.ones((2, 3)), torch.ones(2, 3, requires_grad=True).bfloat16()]
)
@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_put_back_into_another_kind_or_type(output, zeros):
    into = sf.put_back(output, BATCH, only_micro_batch(), into=zeros((2, 5)))
    assert into.tolist() == (IDS > 0).tolist()


def test_put_back_checks_its_arguments():
    with pytest.raises(sf.StepfeedError, match="cut off fractions"):
        sf.put_back(np.ones((2, 3)), BATCH, only_micro_batch(), into=np.zeros_like(IDS))
    with pytest.raises(sf.StepfeedError, match=r"needs one that starts \(2, 3\)"):
        sf.put_back(np.ones((2, 5)), BATCH, only_micro_batch())
    with pytest.raises(sf.StepfeedError, match=r"needs \(2, 4\)"):
        sf.put_back(np.ones((2, 2)), BATCH, only_micro_batch(), into=np.zeros((2, 5)))


@pytest.mark.parametrize("kind", [np.array, torch.tensor, list])
@pytest.mark.parametrize("packed", [False, True])
def test_counts_give_each_sample_its_own_images(kind, packed):
    own = [[10, 11], [], [30], [40]]
    batch = {"input_ids": np.ones((4, 3), int), "images": kind([10, 11, 30, 40])}
    counts = {"images": kind([2, 0, 1, 1])}
    for budget in (3, 6):
        for micro in sf.plan_step([3] * 4, sf.Layout(budget, packed=packed))[0]:
            images = sf.take(batch, micro, counts=counts)["images"]
            assert list(images) == [image for k in micro.indices for image in own[k]]
    for wrong in ([2, 1, 1], [2, 1, 1, 1]):
        with pytest.raises(sf.StepfeedError, match="the field has 4 rows and the batch 4 samples"):
            sf.take(batch, micro, counts={"images": wrong})
