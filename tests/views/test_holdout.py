import numpy as np
import pytest
from feeds import Games, Sized, assert_resumes_at_every_step
from hypothesis import given, settings
from hypothesis import strategies as st
from reading.reading_kit import source_of
from views.view_kit import held_rows, numbered, recipe_of, rows_of, samples_of

import stepfeed as sf
from stepfeed.sources.holdout import is_held_out


@pytest.mark.parametrize("fraction", [0.001, 0.1, 0.5, 0.999])
def test_membership_is_the_stated_rule(fraction):
    held = held_rows(3000, fraction)
    assert np.flatnonzero(is_held_out(np.arange(3000), fraction)).tolist() == held
    share = is_held_out(np.arange(10**6), fraction).mean()
    assert abs(share - fraction) < 4 * (fraction * (1 - fraction) / 10**6) ** 0.5
    for where in (None, "size > 0"):  # the bits are computed, and then stored
        rows = source_of(Sized([1] * 3000), holdout=fraction, where=where).pieces.rows
        kept, positions = np.setdiff1d(np.arange(3000), held), np.arange(len(rows))
        assert rows[positions].tolist() == kept.tolist()
        assert rows[positions[::-1]].tolist() == kept[::-1].tolist()
        assert rows.positions(kept).tolist() == positions.tolist()


def test_a_larger_holdout_holds_all_that_a_smaller_one_does():
    rows = np.arange(10**5)
    assert is_held_out(rows, 0.011)[is_held_out(rows, 0.01)].all()


def tokens_seen(recipe):
    batches = (b for step in sf.Feed(recipe, sf.Layout(64, packed=True)) for b in step.batches)
    return {token for batch in batches for token in batch.data["input_ids"].ravel().tolist()}


@settings(max_examples=40)
@given(
    st.integers(0, 2**32),
    st.sampled_from([None, "size > 1", "size != 3"]),
    st.sampled_from(["split", "truncate", "skip", "concat"]),
    st.integers(3, 8),
    st.integers(1, 3),
)
def test_no_held_out_token_is_trained_on(tmp_path_factory, seed, where, oversize, length, files):
    folder = tmp_path_factory.mktemp("files")
    documents = numbered(np.random.default_rng(seed).integers(1, 10, 120))
    for number in range(files):  # whatever is appended, the rows are the same
        own = documents[40 * number : 40 * (number + 1)]
        np.concatenate([[*each[1:], 0] for each in own]).astype("u2").tofile(
            folder / f"{number}.bin"
        )
    source = sf.Source(folder, dtype="uint16", eos=0, where=where, epochs=2)
    cut = {"max_length": length, "oversize": oversize, "holdout": 0.4}
    recipe = sf.Recipe(sources={f"s{seed}": source}, seed=seed, tokens_per_step=64, **cut)
    held = {token for row in held_rows(120, 0.4) for token in documents[row]}
    assert not tokens_seen(recipe) & held
    assert tokens_seen(recipe.held_out()) - {0} <= held


def test_held_out_is_one_pass_over_every_source_that_has_some():
    def store():
        return Sized([3] * 100)

    ramp = {"type": "linear", "start_lr": 1.0, "stop_lr": 0.0}
    recipe = sf.Recipe(
        sources={
            "paused": sf.Source(store(), weight=0),
            "fading": sf.Source(store(), weight=ramp, epochs=3),
            "own": sf.Source(store(), holdout=0.5),
            "none": sf.Source(store(), holdout=0),
            "tiny": Sized([3] * held_rows(100, 0.1)[0]),
            "games": sf.Source(Games([10] * 10, finished=True), window=sf.Window(episodes=2)),
        },
        steps=5,
        tokens_per_step={"type": "linear", "start_lr": 30, "stop_lr": 6},
        lr=ramp,
        holdout=0.1,
        blend=sf.Blend(temperature=2),
    )
    held = recipe.held_out()
    assert (held.steps, held.lr, held.tokens_per_step) == (None, None, 30)
    fractions = {"paused": 0.1, "fading": 0.1, "own": 0.5, "games": 0.1}
    expected = [(name, row) for name, each in fractions.items() for row in held_rows(100, each)]
    assert sorted(sample[:2] for sample in samples_of(held)) == sorted(expected)
    assert samples_of(held.held_out()) == samples_of(held)


def test_nothing_on_one_side_is_an_error():
    with pytest.raises(sf.StepfeedError, match="holdout: is not set"):
        recipe_of([[1]]).held_out()
    with pytest.raises(sf.StepfeedError, match="nothing is held out: raise it"):
        recipe_of([[1]], holdout=1e-9).held_out()
    with pytest.raises(sf.StepfeedError, match="has no held-out samples"):
        sf.Feed(recipe_of([[1]], {"part": "held_out"}))
    with pytest.raises(sf.StepfeedError, match="all its 1 rows are held out"):
        sf.Feed(recipe_of([[1]], holdout=0.999999))


def test_a_store_may_list_its_rows():
    class Scattered(Games):
        def episode_rows(self, first, stop):
            return np.array(super().episode_rows(first, stop))[::2]

    store, held = Scattered([10] * 12, finished=True), held_rows(120, 0.3)
    for window in (None, sf.Window(episodes=4)):
        rows = rows_of(recipe_of(store, holdout=0.3, where="size > 0", window=window))
        assert sorted(rows) == [row for row in range(0, 120, 2) if row not in held]


def test_a_source_has_its_own_cut():
    documents = numbered([2, 6])
    sources = {
        "a": documents,
        "b": sf.Source(documents, max_length=3),
        "c": sf.Source(documents, oversize="skip"),
        "d": sf.Source(documents, oversize="concat", max_length=5),
    }
    recipe = sf.Recipe(sources=sources, samples_per_step=9, max_length=4, oversize="truncate")
    sizes = sorted((each.source, each.stop - each.start) for each in samples_of(recipe))
    assert sizes == [("a", 2), ("a", 4), ("b", 2), ("b", 3), ("c", 2), ("d", 4), ("d", 5)]


@pytest.mark.parametrize(
    ("recipe", "keys", "message"),
    [
        ({}, {"oversize": "skip"}, r"sources\.s\.oversize: skip needs a max_length"),
        ({"oversize": "concat"}, {}, "^oversize: concat needs a max_length"),
        ({"oversize": "concat"}, {"max_length": 1}, r"sources\.s\.max_length: must be at least 2"),
        ({"separate_documents": True}, {}, "^separate_documents: applies only under"),
        ({}, {"separate_documents": True}, r"sources\.s\.separate_documents: applies only"),
        ({"max_length": 4}, {"oversize": "concat", "window": {"episodes": 1}}, "window: does not"),
        ({"max_length": 4, "blend": {"by": "x"}}, {"oversize": "concat"}, "`blend.by` cannot"),
    ],
)
def test_keys_that_cannot_work_together_are_refused(recipe, keys, message):
    with pytest.raises(sf.StepfeedError, match=message):
        recipe_of([[1]], recipe, **keys)


@pytest.mark.parametrize("oversize", ["split", "concat"])
def test_a_run_with_every_view_resumes(oversize):
    data = Sized(np.random.default_rng(1).integers(1, 12, 40))
    sources = {"a": sf.Source(data, where="size != 4", epochs=2), "b": sf.Source(data, holdout=0.5)}
    cut = {"max_length": 6, "oversize": oversize, "holdout": 0.2}
    assert_resumes_at_every_step(sf.Recipe(sources=sources, tokens_per_step=50, **cut))
