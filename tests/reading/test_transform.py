"""`Source.transform` and `SkipSample`, as a loop without torch sees them."""

import os
import pickle

import numpy as np
import pytest
from corpora import jsonl, write
from parts.parts_kit import PAIR, TRANSLATION, records_of
from reading.reading_kit import write_tar

import stepfeed as sf
from stepfeed.cli.listing import print_step
from stepfeed.order.order import Order
from stepfeed.report.lookup import describe_step

ROWS = [[row + 1] * (2 + row * 7 % 9) for row in range(40)]
LAYOUTS = [
    sf.Layout(999),
    sf.Layout(999, packed=True, round_to=4),
    sf.Layout(256, widths=[8, 16]),
    sf.Layout(256, packed=True, widths=[32, 256]),
]


def recipe_of(data, transform=None, recipe=(), **keys):
    usual = {"samples_per_step": 8, "shuffle": False}
    source = sf.Source(data, transform=transform, **keys)
    return sf.Recipe(sources={"s": source}, **usual | dict(recipe))


def skipping(*rows):
    def transform(sample):
        if (sample["input_ids"] if isinstance(sample, dict) else sample)[0] - 1 in rows:
            raise sf.SkipSample("torn")
        return sample

    return transform


def trained_rows(steps):
    return sorted(each.row for step in steps for batch in step.batches for each in batch.samples)


def assert_same_batches(step, other):
    assert step.targets == other.targets
    for batch, expected in zip(step.batches, other.batches, strict=True):
        np.testing.assert_equal(batch.data, expected.data)
        np.testing.assert_equal((batch.weights, batch.scale), (expected.weights, expected.scale))


@pytest.mark.parametrize("loss_per", ["token", "sample"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_batch_is_that_of_the_rest(layout, loss_per, tmp_path):
    write(path := tmp_path / "a.jsonl", jsonl({"input_ids": row} for row in ROWS[:8]))
    settings = {"loss_per": loss_per}
    [step] = sf.Feed(recipe_of(path, skipping(1, 5), settings), layout)
    [rest] = sf.Feed(recipe_of([ROWS[n] for n in (0, 2, 3, 4, 6, 7)], None, settings), layout)
    assert_same_batches(step, rest)
    assert np.flatnonzero(step.skipped).tolist() == [1, 5]
    assert step.metrics["skipped_samples/s"] == 2


@pytest.mark.parametrize(
    ("field", "layout"), [(PAIR, LAYOUTS[0]), (PAIR, LAYOUTS[1]), (TRANSLATION, LAYOUTS[2])]
)
def test_two_sequences_go_together(field, layout):
    def transform(sample):
        if sample["number"] % 2:
            raise sf.SkipSample
        return sample

    records = [each | {"number": n} for n, each in enumerate(records_of(field, 6, longest=6))]
    keys = {"recipe": {"tokenizer": "bytes"}, "field": field, "keep": ["number"]}
    [step] = sf.Feed(recipe_of(records, transform, **keys), layout)
    [rest] = sf.Feed(recipe_of(records[::2], **keys), layout)
    assert_same_batches(step, rest)


@pytest.mark.parametrize("separate", [False, True])
def test_joined_documents_are_transformed_as_one_sample(separate):
    settings = {"max_length": 16, "oversize": "concat", "separate_documents": separate}
    feeds = (sf.Feed(recipe_of(ROWS, f, settings), LAYOUTS[1]) for f in (skipping(), None))
    for step, plain in zip(*feeds, strict=True):
        assert_same_batches(step, plain)


def test_a_skip_changes_no_place_and_no_state():
    settings = {"shuffle": True, "steps": 7}
    clean = [(list(s.samples), s.state) for s in sf.Feed(recipe_of(ROWS, None, settings))]
    for rank in range(3):
        feed = sf.Feed(recipe_of(ROWS, skipping(3, 9), settings), dp_rank=rank, dp_size=3)
        assert [(list(step.samples), step.state) for step in feed] == clean


def test_workers_run_it_with_the_seed_that_a_collate_gets():
    def transform(sample, seed):
        sample["x"] += 1  # in place, which the next epoch must not see
        return sample | {"seed": seed, "process": os.getpid()}

    def collate(samples, seeds):
        assert [sample["seed"] for sample in samples] == seeds
        return samples

    recipe = recipe_of([{"x": np.zeros(2)} for _ in range(8)], transform, epochs=2)
    alone, ahead = (
        [x for step in sf.Feed(recipe, collate=collate, workers=n) for x in step.batches[0].data]
        for n in (0, 2)
    )
    assert [x["seed"] for x in alone] == [x["seed"] for x in ahead]
    assert len({x["seed"] for x in alone}) == 16
    assert {x["x"][0] for x in alone + ahead} == {1}
    assert os.getpid() not in {x["process"] for x in ahead}


def test_fields_that_it_adds_reach_the_batch(tmp_path):
    write(path := tmp_path / "a.jsonl", jsonl({"input_ids": row} for row in ROWS[:8]))
    [step] = sf.Feed(recipe_of(path, lambda sample: sample | {"pixels": np.ones(3)}))
    assert step.batches[0].data["pixels"].shape == (8, 3)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_skip_is_logged_by_shard_and_key(workers, tmp_path, caplog):
    def decode(sample):
        if sample["jpg"] == b"bad":
            raise sf.SkipSample("not a JPEG")
        return {"pixels": np.frombuffer(sample["jpg"], np.uint8)}

    write_tar(path := tmp_path / "a.tar", [("one.jpg", b"abc"), ("two.jpg", b"bad")])
    [step] = sf.Feed(recipe_of(path, decode), workers=workers)
    assert step.batches[0].data["pixels"].tolist() == [[97, 98, 99]]
    assert caplog.messages == [
        f"stepfeed: step 0 skips source 's', row 1 ({path}, key 'two'): not a JPEG"
    ]


@pytest.mark.parametrize("workers", [0, 1])
def test_an_emptied_batch_is_a_filler_even_if_the_whole_step_is_skipped(workers):
    recipe = recipe_of(ROWS[:16], skipping(*range(9)))
    first, second = sf.Feed(recipe, sf.Layout(99, max_samples=1), workers=workers)
    assert (first.targets, trained_rows([first, second])) == (0, list(range(9, 16)))
    fillers = [batch for step in (first, second) for batch in step.batches if batch.filler]
    assert [(batch.scale, batch.data["input_ids"][0, 0] > 9) for batch in fillers] == [
        (0, True)
    ] * 9
    assert first.batches[-1].last


def test_ranks_without_torch_settle_a_step():
    recipe = recipe_of(ROWS[:8], skipping(1, 5))
    steps = [next(iter(sf.Feed(recipe, dp_rank=rank, dp_size=3))) for rank in range(3)]
    with pytest.raises(sf.StepfeedError, match=r"every rank.*\(ranks, 8\)"):
        steps[0].settle([1, 5])
    steps = pickle.loads(pickle.dumps(steps))
    gathered = np.stack([step.skipped for step in steps])
    targets = sum(len(ROWS[row]) - 1 for row in (0, 2, 3, 4, 6, 7))
    for step in steps * 2:
        step.settle(gathered)
        assert [x.scale for x in step.batches] == [
            0 if x.filler else 1 / targets for x in step.batches
        ]
        assert (step.metrics["targets"], step.metrics["skipped_samples/s"]) == (targets, 2)


def test_too_many_skips_are_an_error():
    feed = sf.Feed(recipe_of(ROWS, skipping(*range(10))))
    assert trained_rows(feed) == trained_rows(feed) == list(range(10, 40))  # counted anew
    recipe = recipe_of(ROWS, transform := skipping(*range(0, 40, 3)))
    with pytest.raises(sf.StepfeedError, match=r"11 of 32 .* max_skipped 0.01 .*row 30: torn"):
        list(sf.Feed(recipe))
    assert len(trained_rows(sf.Feed(recipe_of(ROWS, transform, max_skipped=0.2)))) == 26


def test_ranks_that_never_settle_count_their_own():
    recipe = recipe_of(ROWS, skipping(*range(1, 40)))
    with pytest.raises(sf.StepfeedError, match="max_skipped"):
        list(sf.Feed(recipe, dp_rank=0, dp_size=2))


class Torn:
    """Its first row, and another, cannot be read."""

    def __init__(self, make):
        self.make = make

    def __len__(self):
        return 8

    def __getitem__(self, row):
        if row in (0, 5):
            raise sf.SkipSample
        return self.make(ROWS[row])


class TornStore(Torn):
    fingerprint, sizes = "torn", np.array([len(row) for row in ROWS[:8]])

    def read(self, rows):
        return [self[row] for row in rows]


def labelled(ids):
    return {"input_ids": ids, "labels": [-100, -100, *ids[2:]]}


@pytest.mark.parametrize("make", [list, labelled, lambda ids: {"x": float(ids[0])}])
@pytest.mark.parametrize("kind", ["measured", "sized", "store"])
def test_a_dataset_may_skip(kind, make):
    kept = [1, 2, 3, 4, 6, 7]
    sizes = {"sizes": TornStore.sizes} if kind == "sized" else {}
    [step] = sf.Feed(recipe_of(TornStore(make) if kind == "store" else Torn(make), **sizes))
    sizes = {} if kind == "measured" else {"sizes": TornStore.sizes[kept]}
    [rest] = sf.Feed(recipe_of([make(ROWS[row]) for row in kept], **sizes))
    assert_same_batches(step, rest)


def test_a_skip_where_none_can_be_says_where_to_raise_it():
    texts = recipe_of(Torn(str), recipe={"tokenizer": "bytes"})
    for recipe, collate in ((texts, None), (recipe_of(ROWS), lambda x: skipping(0)(x[0]))):
        with pytest.raises(sf.StepfeedError, match=r"raised SkipSample.*`transform`"):
            list(sf.Feed(recipe, collate=collate))


@pytest.mark.parametrize("collate", [None, list])
@pytest.mark.parametrize(
    ("data", "keys", "transform", "message"),
    [
        (ROWS, {}, lambda ids: ids[1:], "changed its size from 2 to 1"),
        (ROWS, {}, labelled, "changed its targets from 1 to 0"),
        (ROWS, {}, lambda ids: None, "returned None"),
        (ROWS, {}, lambda ids: 1 / 0, "failed with ZeroDivisionError"),
        ([np.zeros(4)], {"sizes": len}, lambda x: x[:3], "changed its size from 4 to 3"),
        ([{"n": 4}], {"extra_sizes": {"n": "n"}}, lambda x: {"n": 5}, "changed its n from 4 to 5"),
    ],
)
def test_a_bad_transform_names_its_sample(data, keys, transform, message, collate):
    with pytest.raises(sf.StepfeedError, match=f"source 's', row 0.*{message}"):
        list(sf.Feed(recipe_of(data, transform, **keys), collate=collate))


def test_a_recipe_file_names_no_function():
    with pytest.raises(sf.StepfeedError, match=r"transform: must be a function.*in Python"):
        sf.Source(ROWS, transform="images.decode")


def padded(rows):
    return {"input_ids": np.array([row + [0] * (12 - len(row)) for row in rows])}


@pytest.mark.parametrize(
    ("data", "collate"),
    [
        (ROWS, list),
        (ROWS, padded),
        ([0.5, 1.5, 2.5], np.array),
        ([{"x": np.ones(2)}] * 3, lambda samples: np.stack([2 * x["x"] for x in samples])),
        ([(np.ones(2), 1)] * 3, lambda samples: list(map(np.array, zip(*samples, strict=True)))),
    ],
)
def test_a_collate_that_drops_a_sample_is_refused(data, collate):
    assert list(sf.Feed(recipe_of(data), collate=collate))
    with pytest.raises(sf.StepfeedError, match=r"`collate` kept \d of .*SkipSample"):
        list(sf.Feed(recipe_of(data), collate=lambda samples: collate(samples[1:])))


@pytest.mark.parametrize(
    "collate",
    [
        lambda rows: {"input_ids": np.concatenate(rows)[None]},
        lambda rows: np.concatenate(rows)[:24].reshape(2, 12),
        lambda rows: [np.concatenate(rows), np.array([len(row) for row in rows])],
        lambda rows: rows[0],
    ],
)
def test_a_collate_may_have_fewer_rows_for_other_reasons(collate):
    assert trained_rows(sf.Feed(recipe_of(ROWS), collate=collate)) == list(range(40))


def test_show_transforms_and_tells_of_skips(capsys):
    order = Order(recipe_of(ROWS, lambda ids: [2 * token for token in skipping(1)(ids)]))
    step = describe_step(order, order.start, 0, None, 1)
    assert step["samples"][0]["text"] == "2 2"
    print_step(step, full=False)
    assert "s, row 1 | 9 tokens | epoch 0 | skipped: torn" in capsys.readouterr().out


def test_frames_of_atoms_stay_frames(tmp_path):
    def transform(frame):
        if frame["energy"] == 1:
            raise sf.SkipSample
        return {**frame, "coord": frame["coord"] + 1}

    for name, text in {"type": "0 1", "coord": "0 0 0 0 0 0\n" * 3, "energy": "0\n1\n2"}.items():
        write(tmp_path / f"{name}.raw", text)
    write(tmp_path / "nopbc", "")
    [step] = sf.Feed(recipe_of(tmp_path, transform), LAYOUTS[1])
    data = step.batches[0].data
    assert (data["natoms"].tolist(), data["coord"].sum()) == ([2, 2], 12)
    with pytest.raises(sf.StepfeedError, match="changed its atoms from 2 to 1"):
        list(sf.Feed(recipe_of(tmp_path, lambda frame: {**frame, "coord": frame["coord"][:1]})))


def test_a_store_that_grows_is_transformed_in_a_worker(tmp_path):
    log = sf.EpisodeLog(tmp_path)
    log.append({"input_ids": ROWS[:8]})
    recipe = recipe_of(log, skipping(2), window=sf.Window(episodes=1, count=1))
    assert trained_rows(sf.Feed(recipe, workers=1)) == [0, 1, 3, 4, 5, 6, 7]
