import pickle
from itertools import pairwise

import numpy as np
import pytest
from data.containers import CONTAINERS, plain
from feeds import Sized
from hypothesis import given, settings
from hypothesis import strategies as st
from reading.reading_kit import source_of, write_megatron
from views.view_kit import held_rows, numbered, recipe_of

import stepfeed as sf
from stepfeed.sources import concat

PACKED = sf.Layout(64, packed=True)
CONCAT = {"oversize": "concat", "max_length": 4}


def batch_of(data, layout=PACKED, collate=None, **keys):
    [step] = sf.Feed(recipe_of(data, **CONCAT | keys), layout, collate=collate)
    return plain(step.batches[0].data) | {"targets": step.targets}


@settings(max_examples=80)
@given(
    st.lists(st.integers(0, 14), max_size=25).map(lambda sizes: [5, 1, 3, *sizes]),
    st.integers(2, 9),
    st.fixed_dictionaries(
        {"where": st.sampled_from([None, "size != 2"]), "holdout": st.sampled_from([0, 0.3])}
    ),
    st.sampled_from(["padded", "packed", "separate"]),
    st.sampled_from([2, 7, 99]),
    st.booleans(),
)
def test_every_token_but_the_first_is_a_target_once_an_epoch(
    tmp_path_factory, sizes, length, views, form, totals, is_compiled
):
    documents, held = numbered(sizes), held_rows(len(sizes), views["holdout"])
    kept = [
        d for r, d in enumerate(documents) if r not in held and not (views["where"] and len(d) == 2)
    ]
    stream = [token for document in kept for token in document]
    data = (
        write_megatron(tmp_path_factory.mktemp("m") / "a", documents) if is_compiled else documents
    )
    keys = {"oversize": "concat", "max_length": length, "separate_documents": form == "separate"}
    recipe = recipe_of(data, {"shuffle": True}, **keys, **views)
    layout = sf.Layout(24, packed=form != "padded", round_to=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(concat, "_MOST_TOTALS", totals)
        patch.setattr(concat, "_SIZES_AT_ONCE", 8)
        ranks = [list(sf.Feed(recipe, layout, dp_rank=rank, dp_size=2)) for rank in range(2)]
    pairs, lengths = [], []
    for steps in zip(*ranks, strict=True):
        before = len(pairs)
        for batch in (batch for step in steps for batch in step.batches if not batch.filler):
            ids, labels = batch.data["input_ids"], batch.data["labels"]
            is_target = labels[:, 1:] != -100
            pairs += zip(ids[:, :-1][is_target], labels[:, 1:][is_target], strict=True)
            lengths += batch.samples.sizes.tolist()
            if form == "separate":
                firsts = {document[0] for document in kept if document}
                edges = {
                    *np.flatnonzero(np.isin(ids[0], list(firsts))),
                    *batch.data["cu_sample_lens"],
                }
                assert batch.data["cu_seq_lens_q"].tolist() == sorted(edges)
                parts = np.diff(sorted(edges))
                assert batch.data["position_ids"][0].tolist() == [
                    p for n in parts for p in range(n)
                ]
                assert batch.data["max_length_q"] == parts.max()
        assert steps[0].targets == len(pairs) - before
    wholes = kept if form == "separate" else [stream]
    assert sorted(pairs) == [pair for whole in wholes for pair in pairwise(whole)]
    assert set(sorted(lengths)[1:]) <= {length}


@pytest.mark.parametrize("container", CONTAINERS)
def test_labels_and_masks_go_with_their_tokens(container, tmp_path):
    documents = numbered([2, 3, 1, 4])
    labels = [[1, 2], [-100, 4, 5], [6], [7, -100, 9, 10]]
    masks = [[int(label != -100) for label in each] for each in labels]
    for name, values in [("labels", labels), ("loss_mask", masks)]:
        records = [
            {"input_ids": ids, name: own} for ids, own in zip(documents, values, strict=True)
        ]
        (folder := tmp_path / name).mkdir()
        data = CONTAINERS[container](records, folder)
        batch = batch_of(data)
        assert batch["input_ids"] == [[1, 2, 3, 4, 4, 5, 6, 7, 7, 8, 9, 10]]
        assert batch["labels"] == [[-100, 2, -100, 4, -100, 5, 6, 7, -100, -100, 9, 10]]
        assert (batch["targets"], batch["cu_seq_lens_q"]) == (7, [0, 4, 8, 12])
        assert "cu_sample_lens" not in batch
        batch = batch_of(data, separate_documents=True)
        assert batch["labels"] == [[-100, 2, -100, 4, -100, 5, -100, -100, -100, -100, 9, 10]]
        assert batch["position_ids"] == [[0, 1, 0, 1, 0, 1, 0, 0, 0, 1, 2, 3]]
        assert batch["cu_seq_lens_k"] == [0, 2, 4, 6, 7, 8, 12]
        assert (batch["targets"], batch["cu_sample_lens"]) == (5, [0, 4, 8, 12])


@pytest.mark.parametrize("container", ["list", "jsonl"])
def test_fields_of_tokens_are_joined_and_those_of_rows_are_not(container, tmp_path):
    records = [
        {"input_ids": ids, "gain": [i / 2 for i in ids], "next": ids[1:], "score": 1}
        for ids in numbered([3, 2, 4])
    ]
    data = CONTAINERS[container](records, tmp_path)
    batch = batch_of(data, keep=["gain", "next"], max_length=6)
    assert batch["gain"] == [[i / 2 for i in batch["input_ids"][0]]]
    assert batch["next"] == [[2, 3, 0, 5, 0, 0, 7, 8, 9, 0]]
    assert "score" not in batch_of(data)
    with pytest.raises(sf.StepfeedError, match="`keep` names 'score'"):
        batch_of(data, keep=["score"])


def test_a_collate_gets_whole_samples():
    def given(data, **keys):
        return batch_of(data, collate=lambda samples: {"all": samples}, **keys)["all"]

    assert given(numbered([3, 3])) == [[1, 2, 3, 4], [4, 5, 6]]
    first, _ = given(numbered([3, 3]), separate_documents=True)
    assert plain(first) == {
        "input_ids": [1, 2, 3, 4],
        "labels": [1, 2, 3, -100],
        "position_ids": [0, 1, 2, 0],
    }


@pytest.mark.parametrize("is_compiled", [True, False])
def test_it_mixes_with_other_sources_under_workers_and_when_pickled(tmp_path, is_compiled):
    documents, others = numbered([3, 3]), [[20, 21, 22]]
    joined = sf.Source(write_megatron(tmp_path / "a", documents), **CONCAT, separate_documents=True)
    other = write_megatron(tmp_path / "b", others) if is_compiled else others
    recipe = sf.Recipe(sources={"a": joined, "b": other}, samples_per_step=9, shuffle=False)
    [expected] = sf.Feed(recipe, PACKED)
    data = expected.batches[0].data
    for key, parts in [
        ("cu_seq_lens_q", [[1, 2, 3], [4], [4, 5, 6], [20, 21, 22]]),
        ("cu_sample_lens", [[1, 2, 3, 4], [4, 5, 6], [20, 21, 22]]),
    ]:
        assert data[key].dtype == np.int32
        assert sorted(data["input_ids"][0, a:b].tolist() for a, b in pairwise(data[key])) == parts
    assert expected.targets == np.count_nonzero(data["labels"] != -100) == 6
    with pickle.loads(pickle.dumps(sf.Feed(recipe, PACKED, workers=1))) as feed:
        assert [plain(step.batches[0].data) for step in feed] == [plain(data)]


@pytest.mark.parametrize("totals", [3, 99])
@pytest.mark.parametrize("oversize", ["split", "concat"])
def test_the_first_rows_give_a_prefix_and_rows_and_samples_lead_to_each_other(
    oversize, totals, monkeypatch
):
    monkeypatch.setattr(concat, "_MOST_TOTALS", totals)
    sizes = np.random.default_rng(0).integers(0, 12, 60)
    source = source_of(
        Sized(sizes), where="size != 3", holdout=0.2, max_length=5, oversize=oversize
    )

    def samples(pieces):
        return np.column_stack(pieces.locate(np.arange(len(pieces)))).tolist()

    whole = samples(source.pieces)
    for count in range(5, 60):
        *firsts, last = samples(source.first_episodes(count))
        assert firsts == whole[: len(firsts)]
        assert last[:2] == whole[len(firsts)][:2]
        assert max(row for row, _, _ in source.spans_of(*last)) < count
    for row in range(61) if oversize == "concat" else ():
        holding = [each for each in whole if row in [span[0] for span in source.spans_of(*each)]]
        assert np.column_stack(source.samples_with(row)).tolist() == holding


@pytest.mark.parametrize(
    ("data", "keys", "message"),
    [
        ([{"x": 1.5}], {}, "not tokens"),
        (["some text"], {"sizes": len}, "not tokens"),
        ([{"input_ids": [1, 2, 3], "labels": 1}], {}, "a label of its own"),
        ([{"input_ids": [1, 2, 3], "label": 1}], {"keep": ["label"]}, "a label of its own"),
        ([[1, 2, 3]], {"separate_documents": True}, r"padded layout .* packed=True"),
        ([[1] * 99], {"max_length": 70}, "samples of 70 tokens, over max_tokens 64"),
    ],
)
def test_what_cannot_be_joined_is_refused_before_the_first_step(data, keys, message):
    with pytest.raises(sf.StepfeedError, match=message):
        sf.Feed(recipe_of(data, **CONCAT | keys), sf.Layout(64))


def test_a_forecast_counts_the_samples_and_reads_none():
    store = Sized([5] * 20)
    figures = sf.forecast(recipe_of(store, **CONCAT)).sources["s"]
    assert (figures.samples, figures.tokens, store.reads) == (33, 132, [])
