"""Samples of two sequences are within budget as they are really padded, and none is lost."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from parts.parts_kit import PAIR, TRANSLATION, ended, recipe_of, records_of

import stepfeed as sf
from stepfeed.batching.twofold import plan_twofold


def sequences_in(data, count):
    """Return the first `count` samples' sequences, two by two, without padding."""
    if "decoder_attention_mask" in data:
        sides = zip(data["input_ids"], data["labels"], strict=True)
        rows = [row for both in sides for row in both]
    elif "cu_seq_lens_q" in data:
        rows = np.split(data["input_ids"][0], data["cu_seq_lens_q"][1:-1])
    else:
        rows = data["input_ids"]
    return [row[row > 0].tolist() for row in rows[: 2 * count]]


def sequences_of(record):
    prompt = record.get("prompt", "")
    return [ended(prompt + text) for part, text in record.items() if part != "prompt"]


@settings(max_examples=120)
@given(
    st.sampled_from([(PAIR, False), (PAIR, True), (TRANSLATION, False)]),
    st.sampled_from([1, 2, 7, 40]),
    st.integers(1, 4),
    st.integers(64, 300),
    st.fixed_dictionaries(
        {},
        optional={
            "round_to": st.sampled_from([2, 8]),
            "widths": st.sampled_from([[8, 24, 64], [32, 56]]),
            "max_samples": st.integers(1, 5),
            "count_multiple": st.integers(1, 3),
        },
    ),
)
def test_every_sample_lies_whole_in_one_micro_batch_that_fits(form, count, ranks, budget, options):
    (field, packed), seen, slots, computed = form, [], set(), 0
    records, layout = records_of(field, count), sf.Layout(budget, packed=packed, **options)
    for rank in range(ranks):
        [step] = sf.Feed(recipe_of(records, field), layout, dp_rank=rank, dp_size=ranks)
        slots.add(len(step.batches))
        for batch in step.batches:
            rows = batch.samples.rows.tolist()
            arrays = [batch.data[name] for name in ("input_ids", "labels")[: 1 + (field != PAIR)]]
            computed += (tokens := sum(array.size for array in arrays))
            assert tokens <= budget
            assert len(rows) <= (layout.max_samples or count)
            for width in (array.shape[1] for array in arrays):
                assert width in (layout.widths or range(0, budget + 1, layout.round_to))
            expected = [sequence for row in rows for sequence in sequences_of(records[row])]
            assert sequences_in(batch.data, len(rows)) == expected
            assert batch.weights.tolist() == [1 / step.targets] * len(rows)
            seen += rows
    assert sorted(seen) == list(range(count))
    assert slots == {step.metrics["slots"]}
    assert step.metrics["slots"] % layout.count_multiple == 0
    assert step.metrics["slots_bound"] <= step.metrics["slots"]
    assert (step.metrics["tokens"], step.metrics["padded_tokens"]) == (step.tokens, computed)


@pytest.mark.parametrize(
    ("field", "layout"),
    [
        (PAIR, sf.Layout(30)),
        (PAIR, sf.Layout(40, widths=[8, 16, 40])),
        (PAIR, sf.Layout(32, packed=True, round_to=8)),
        (PAIR, sf.Layout(99, packed=True, widths=[24])),
        (TRANSLATION, sf.Layout(16, round_to=8)),
        (TRANSLATION, sf.Layout(99, widths=[8])),
    ],
)
def test_a_sample_that_cannot_fit_is_refused_at_once_and_the_advice_works(field, layout):
    records = records_of(field, 40)
    with pytest.raises(sf.StepfeedError, match=r"row \d+.* has sequences of") as refusal:
        sf.Feed(recipe_of(records, field), layout)
    max_length = int(re.search(r"max_length to (\d+)", str(refusal.value))[1])
    [step] = sf.Feed(
        recipe_of(records, field, {"max_length": max_length, "oversize": "skip"}), layout
    )
    assert max(batch.data["input_ids"].size for batch in step.batches) <= layout.max_tokens


def test_long_sources_are_kept_apart_from_long_targets():
    sizes = np.array([[90, 10], [10, 90]] * 8)
    plan = plan_twofold(sizes, "translation", sf.Layout(400), dp_size=2)
    assert (plan.slots, plan.metrics["padding"]) == (2, 0)
