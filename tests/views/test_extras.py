"""Extra sizes, buckets, targets and units, through a feed."""

import gzip
import io
import json
import pickle
import re
import tarfile

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import stepfeed as sf
from stepfeed.cli.app import app

LAYOUT = sf.Layout(120, packed=True, extra_limits={"patches": 100})
RECORDS = [
    {"text": "x" * (5 + n * 7 % 40), "n": n * 37 % 90, "lang": "abc"[n % 3], "secs": (n + 1) / 100}
    for n in range(40)
]


def held(kind, folder, records=RECORDS):
    frame, path = pd.DataFrame(records), folder / f"data.{kind}"
    if kind == "jsonl":
        path.write_text("".join(json.dumps(each) + "\n" for each in records))
    elif kind in ("csv", "parquet"):
        getattr(frame, f"to_{kind}")(path, index=False)
    elif kind == "hub":
        import datasets

        return datasets.Dataset.from_list(records)
    return {"list": records, "frame": frame}.get(kind, path)


def recipe_of(source, **keys):
    return sf.Recipe(sources={"a": source}, samples_per_step=20, tokenizer="bytes", **keys)


def batches_of(recipe, layout=LAYOUT, **keys):
    feeds = [sf.Feed(recipe, layout, dp_rank=rank, dp_size=2, **keys) for rank in (0, 1)]
    return [b.samples.rows.tolist() for feed in feeds for step in feed for b in step.batches]


def check(batches, rows=range(40)):
    assert sorted(row for batch in batches for row in batch) == list(rows)
    for batch in batches:
        assert sum(RECORDS[row]["n"] for row in batch) <= 100
        assert len({RECORDS[row]["lang"] for row in batch}) <= 1


@pytest.mark.parametrize("whole", [{}, {"sizes": "secs", "size_unit": 0.01}])
@pytest.mark.parametrize("kind", ["list", "frame", "jsonl", "csv", "parquet", "hub"])
def test_a_field_an_array_and_a_function_agree_in_every_container(tmp_path, kind, whole):
    def given(data, get):
        keys = {"extra_sizes": {"patches": get("n")}, "bucket": get("lang"), "targets": get("n")}
        return recipe_of(sf.Source(data, **keys, **whole))

    def function(name):
        return lambda record: int(record[name]) if name == "n" else record[name]

    check(expected := batches_of(given(RECORDS, str)))
    for get in (str, function, lambda name: [each[name] for each in RECORDS]):
        recipe = given(held(kind, tmp_path), get)
        assert batches_of(recipe) == expected
        for step in sf.Feed(recipe, LAYOUT):
            total = sum(RECORDS[row]["n"] for row in step.samples.rows)
            assert step.targets == step.extra_sizes["patches"] == total
            assert step.metrics["extra/patches"] == total
            assert not whole or step.samples.sizes.tolist() == (step.samples.rows + 1).tolist()


def test_fields_of_a_tars_json(tmp_path):
    with tarfile.open(path := tmp_path / "a.tar", "w") as tar:
        for number, record in enumerate(RECORDS):
            member = tarfile.TarInfo(f"{number:03}.json")
            member.size = len(content := json.dumps(record).encode())
            tar.addfile(member, io.BytesIO(content))
    source = sf.Source(path, extra_sizes={"patches": "json.n"}, bucket="json.lang")
    check(batches_of(recipe_of(source), collate=list))


def test_a_window_over_a_log_that_grows(tmp_path):
    log = sf.EpisodeLog(tmp_path / "log")
    log.append({"n": np.array([each["n"] for each in RECORDS]), "kind": np.arange(40) % 3})
    for bucket in ("kind", lambda sample: sample["kind"]):
        window = sf.Window(episodes=1, count=1)
        keys = {"extra_sizes": {"patches": "n"}, "bucket": bucket, "window": window}
        check(batches_of(recipe_of(sf.Source(tmp_path / "log", **keys))))
    with pytest.raises(sf.StepfeedError, match=r"row \d+.* patches, over"):
        batches_of(
            recipe_of(sf.Source(tmp_path / "log", **keys)),
            sf.Layout(9, extra_limits={"patches": 9}),
        )


def test_the_keys_change_no_order_and_no_state(tmp_path):
    plain = sf.Source(held("jsonl", tmp_path))
    one = next(iter(sf.Feed(recipe_of(plain))))
    for how in ("n", lambda record: record["n"]):
        source = plain.replace(extra_sizes={"patches": how}, bucket=how)
        other = next(iter(sf.Feed(recipe_of(source), LAYOUT)))
        assert (list(one.samples), one.state) == (list(other.samples), other.state)


def test_a_feed_with_workers_or_from_a_pickle(tmp_path):
    keys = {"extra_sizes": {"patches": "n"}, "bucket": "lang", "targets": "n"}
    recipe = recipe_of(sf.Source(held("jsonl", tmp_path), **keys))
    for feed in (
        sf.Feed(recipe, LAYOUT, workers=1),
        pickle.loads(pickle.dumps(sf.Feed(recipe, LAYOUT))),
    ):
        check([batch.samples.rows.tolist() for step in feed for batch in step.batches])


def test_groups_holdout_and_a_source_without_the_size():
    images = sf.Source(RECORDS, extra_sizes={"patches": "n"}, bucket="lang")
    sources = {"g": sf.Group({"images": images}), "text": sf.Source(RECORDS, holdout=0.3)}
    recipe = sf.Recipe(sources=sources, samples_per_step=20, tokenizer="bytes")
    for step in [*sf.Feed(recipe, LAYOUT), *sf.Feed(recipe.held_out(), LAYOUT)]:
        rows = [each.row for each in step.samples if each.source == "g/images"]
        assert step.extra_sizes == {"patches": sum(RECORDS[row]["n"] for row in rows)}
        assert all(len({each.source for each in batch.samples}) == 1 for batch in step.batches)


@pytest.mark.parametrize(
    "field",
    [
        {"source": "text", "target": "lang"},
        {"prompt": "lang", "chosen": "text", "rejected": "lang"},
    ],
)
def test_samples_of_two_sequences(field):
    source = sf.Source(RECORDS, field=field, extra_sizes={"patches": "n"}, bucket="lang")
    check(batches_of(recipe_of(source), sf.Layout(300, extra_limits={"patches": 100})))


@pytest.mark.parametrize("kind", ["list", "jsonl"])
def test_a_sample_over_a_limit_is_refused_at_once_and_the_advice_works(tmp_path, kind):
    records = [*RECORDS, RECORDS[0] | {"n": 101}, RECORDS[0] | {"n": None}]
    source = sf.Source(held(kind, tmp_path, records), extra_sizes={"patches": "n"}, bucket="lang")
    with pytest.raises(sf.StepfeedError, match=r"row 41.*'n' is null or missing"):
        sf.Feed(recipe_of(source), LAYOUT)
    with pytest.raises(sf.StepfeedError, match=r"row 40.* has 101 patches") as refusal:
        sf.Feed(recipe_of(source.replace(exclude=[41])), LAYOUT)
    where = re.search(r'where: "(.*)"', str(refusal.value))[1]
    check(batches_of(recipe_of(source.replace(where=where))))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "'patches', which is no extra size"),
        ({"extra_sizes": {"patches": "m"}}, "extra_sizes.patches: there is no field 'm'"),
        ({"extra_sizes": {"patches": "lang"}}, "is text"),
        ({"extra_sizes": {"patches": "secs"}}, "must be a whole number"),
        ({"extra_sizes": {"patches": [1, 2]}}, "40 samples, but 2 values"),
        ({"extra_sizes": {"patches": 1}, "max_length": 9, "oversize": "split"}, "whole rows"),
        ({"bucket": "lang", "max_length": 9, "oversize": "concat"}, "whole rows"),
        ({"targets": "n", "max_length": 9, "oversize": "truncate"}, "whole rows"),
        ({"bucket": lambda record: record}, "row 0.*a bucket's label"),
        ({"bucket": lambda record: record["m"]}, "row 0.*KeyError"),
        ({"sizes": "secs"}, "give a `size_unit`"),
        ({"size_unit": 0.1}, "needs `sizes`"),
    ],
)
def test_refusals(keys, message):
    with pytest.raises(sf.StepfeedError, match=message):
        sf.Feed(recipe_of(sf.Source(RECORDS, **keys)), LAYOUT)


def test_one_number_for_all():
    step, _ = sf.Feed(recipe_of(sf.Source(RECORDS, sizes=3, targets=2, extra_sizes={"none": 0})))
    assert step.extra_sizes == {"none": 0}
    assert (step.tokens, step.targets, step.batches[0].scale) == (60, 40, 1 / 40)


def test_a_lhotse_manifest_in_two_units(tmp_path):
    durations = [0.07, 0.071, 1.1, float(np.float32(0.07)), 16.04]
    with gzip.open(path := tmp_path / "cuts.jsonl.gz", "wt") as file:
        for number, duration in enumerate(durations):
            span = {"id": f"c{number}", "start": 0, "duration": duration, "channel": 0}
            spoken = span | {"recording_id": "r", "text": "hi", "language": "English"}
            print(json.dumps(span | {"supervisions": [spoken], "type": "MonoCut"}), file=file)
    source = sf.Source(path, sizes="duration", size_unit=0.01, bucket="supervisions.0.language")
    [step] = sf.Feed(recipe_of(source, shuffle=False), collate=list)
    assert step.samples.sizes.tolist() == [7, 8, 110, 7, 1604]
    feed = sf.Feed(recipe_of(source.replace(size_unit=1), shuffle=False), collate=list)
    assert next(iter(feed)).samples.sizes.tolist() == [1, 1, 2, 1, 17]
    with pytest.raises(sf.StepfeedError, match="size_unit changed"):
        feed.load_state_dict(step.state)


def test_the_forecast_and_show(tmp_path):
    source = {"data": str(held("jsonl", tmp_path)), "extra_sizes": {"patches": "n"}}
    keys = {"sources": {"a": source | {"bucket": "lang", "targets": 2}}, "tokenizer": "bytes"}
    (path := tmp_path / "recipe.json").write_text(json.dumps(keys | {"samples_per_step": 40}))
    [step] = sf.Feed(sf.Recipe.load(path), LAYOUT)

    def run(command, *flags):
        layout = ["--max-tokens", "120", "--packed", "--extra-limit", "patches=100"]
        result = CliRunner().invoke(app, [command, str(path), *layout, *flags])
        assert result.exit_code == 0, result.output
        return result.stdout

    forecast = json.loads(run("plan", "--json"))
    assert forecast["sources"]["a"]["extra_sizes"] == step.extra_sizes
    assert forecast["batching"]["slots"] == len(step.batches)
    assert forecast["batching"]["fill"] == pytest.approx({"patches": step.metrics["fill/patches"]})
    assert forecast["static_batching"]["slots"] == 40
    assert "patches fill" in run("plan", "--html", str(tmp_path / "run.html"))
    assert "2 targets | 37 patches | bucket b" in run("show", "--step", "0")
