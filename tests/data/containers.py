"""The same records in every container, and what a feed makes of them."""

import csv
import json
import re

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

import stepfeed as sf

datasets.disable_progress_bars()


def names_in(records):
    return list(dict.fromkeys(name for record in records for name in record))


def table_of(records):
    """Every key is a column, whichever record has it."""

    return pa.table({name: [record.get(name) for record in records] for name in names_in(records)})


def as_jsonl(records, folder):
    (path := folder / "a.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    return path


def as_csv(records, folder):
    def cell(value):
        return value if isinstance(value, str | None) else json.dumps(value)

    with (path := folder / "a.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["id", *names_in(records)])
        writer.writeheader()
        writer.writerows({"id": "x", **{k: cell(v) for k, v in r.items()}} for r in records)
    return path


def as_parquet(records, folder):
    pq.write_table(table_of(records), path := folder / "a.parquet")
    return path


def as_arrow(records, folder):
    table = table_of(records)
    with pa.ipc.new_file(path := folder / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    return path


def as_saved_dataset(records, folder):
    datasets.Dataset(table_of(records)).save_to_disk(path := folder / "saved")
    return path


FILES = {"jsonl": as_jsonl, "csv": as_csv, "parquet": as_parquet, "arrow": as_arrow}
IN_MEMORY = {
    "list": lambda records, _: records,
    "data frame": lambda records, _: pd.DataFrame(records),
    "data frame from Arrow": lambda records, _: table_of(records).to_pandas(),
    "table": lambda records, _: table_of(records),
    "dataset": lambda records, _: datasets.Dataset(table_of(records)),
    "saved dataset": as_saved_dataset,
}
CONTAINERS = IN_MEMORY | FILES


def recipe_of(data, recipe=(), **keys):
    usual = {"samples_per_step": 999, "shuffle": False}
    return sf.Recipe(sources={"s": sf.Source(data, **keys)}, **usual | dict(recipe))


def plain(data):
    def listed(value):
        if isinstance(value, list):  # of arrays whose shapes differ
            return list(map(listed, value))
        return value.tolist() if hasattr(value, "tolist") else value

    return {name: listed(value) for name, value in data.items()}


def batch_of(data, recipe=(), **keys):
    """Return the one packed batch that holds all of `data`."""
    [step] = sf.Feed(recipe_of(data, recipe, **keys), sf.Layout(999, packed=True))
    return plain(step.batches[0].data) | {"targets": step.targets}


def outcome(recipe, layout):
    """Return a run's steps; or its error, without the place, which each container words anew."""
    try:
        return [
            (
                list(step.samples),
                step.targets,
                step.metrics.get("bad_records/s"),
                [(plain(batch.data), batch.weights.tolist()) for batch in step.batches],
            )
            for step in sf.Feed(recipe, layout)
        ]
    except sf.StepfeedError as error:
        return re.sub(r"^.*?(row|line) \d+( \(.*?\))?", "", str(error))
