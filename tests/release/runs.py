"""Tiny runs of the first release, one for each kind of source. `record.py` stored them.

The stored states recognise this data, so an entry must never be edited. Only the public interface
is used, as the same code has to run on the release and on everything after it.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

import stepfeed as sf

STORED = Path(__file__).parents[1] / "stored/release-1"
USUAL = {"seed": 5, "samples_per_step": 3}
MODIFIED = 1_700_000_000

WORDS = ["ant", "bee hive", "café", "dog", "eel pie", "fox", "gnu 日", "hen run"]
TOKENS = [[10 * row + n + 1 for n in range(size)] for row, size in enumerate([3, 5, 2, 7, 4, 6, 3])]
WITH_EMPTY = [*TOKENS[:2], [], *TOKENS[2:]]
TEXTS = [{"text": word} for word in WORDS]
RECORDS = [{"name": word, "atoms": row % 4 + 2} for row, word in enumerate(WORDS)]
PAIRS = [{"prompt": f"{n}+{n}=", "completion": str(2 * n)} for n in range(3, 10)]
CHATS = [
    {"messages": [{"role": "user", "content": word}, {"role": "assistant", "content": word[:2]}]}
    for word in WORDS[:5]
]


def beside(**makers):
    """Return the rows of TOKENS as dicts, with other fields made from each row's tokens."""
    return [{"input_ids": ids} | {k: make(ids) for k, make in makers.items()} for ids in TOKENS]


PLAIN = beside()
LABELLED = beside(labels=lambda ids: [-100] * (len(ids) // 2) + ids[len(ids) // 2 :])
MASKED = beside(loss_mask=lambda ids: [int(n >= len(ids) // 2) for n in range(len(ids))])
CLASSES = beside(labels=lambda ids: len(ids) % 3)
SCORED = beside(score=lambda ids: len(ids) / 4)
COUNTED = beside(length=len)
EXTRAS = beside(
    advantages=lambda ids: [token / 2 for token in ids],
    logprobs=lambda ids: [-token / 4 for token in ids[1:]],
    reward=lambda ids: len(ids) / 2,
    note=str,
)
RENAMED = [{"ids": ids} for ids in TOKENS]
BOTH = [row | text for row, text in zip(PLAIN, TEXTS, strict=False)]
PADDED = [
    {
        "input_ids": ids + [0] * (8 - len(ids)),
        "attention_mask": [1] * len(ids) + [0] * (8 - len(ids)),
    }
    for ids in TOKENS
]


def atoms_of(record):
    return record["atoms"]


def cost_of(sample):
    return 1 + len(sample["input_ids"]) ** 2


def caption_length(sample):
    return len(sample["txt"])


class Rows:
    def __init__(self, rows, fingerprint=None):
        self.rows = rows
        if fingerprint:
            self.fingerprint = fingerprint

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        return self.rows[row]


class OwnStore:
    fingerprint = "own-1"
    sizes = np.array([len(ids) for ids in TOKENS])

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def read(self, rows):
        return [self.rows[row] for row in rows]


class CountingStore(OwnStore):
    def targets(self, rows, starts, stops):
        labels = (
            self.rows[r]["labels"][a + 1 : b] for r, a, b in zip(rows, starts, stops, strict=True)
        )
        return np.array([sum(label != -100 for label in each) for each in labels], np.int64)


def frame(rows):
    import pandas as pd

    return pd.DataFrame(rows)


def dataset(rows):
    from datasets import Dataset

    return Dataset.from_list(rows)


def one_split(rows):
    from datasets import DatasetDict

    return DatasetDict(train=dataset(rows))


@dataclass(frozen=True)
class Run:
    """`sources` are dicts of a recipe file, or a function from the data folder to `sf.Source`s."""

    sources: dict | Callable
    settings: dict = field(default_factory=dict)

    @property
    def has_file(self):
        return not callable(self.sources)


def on_disk(path, recipe=(), **source):
    epochs = {} if "window" in source else {"epochs": 2}
    return Run({"s": {"data": f"../data/{path}"} | epochs | source}, dict(recipe))


def in_python(make, recipe=(), **source):
    return Run(lambda data: {"s": sf.Source(make(data), epochs=2, **source)}, dict(recipe))


def held(rows, recipe=(), *, within=list, **source):
    return in_python(lambda _: within(rows), recipe, **source)


def cut(oversize):
    return {"max_length": 4, "oversize": oversize}


BYTES = {"tokenizer": "bytes"}
LOCAL = {"tokenizer": "../data/tokenizer"}
SKIP = {"bad_records": "skip"}
TABLE = pa.Table.from_pylist
LATEST = {"episodes": 3, "stride": 1, "samples": 6, "count": 3, "latest": True}

RUNS = {
    # Text in files
    "jsonl": on_disk("texts.jsonl", BYTES),
    "json-array": on_disk("texts.json", BYTES),
    "csv": on_disk("texts.csv", BYTES),
    "csv-title-semicolons": on_disk("titled.csv", BYTES),
    "tsv": on_disk("texts.tsv", BYTES),
    "text-by-file": on_disk("notes/*.txt", BYTES),
    "text-by-line": on_disk("prose.txt", BYTES, document="line"),
    "text-by-paragraph": on_disk("prose.txt", BYTES, document="paragraph"),
    "parquet": on_disk("texts.parquet", BYTES),
    "arrow": on_disk("texts.arrow", BYTES),
    "gzip": on_disk("texts.jsonl.gz", BYTES),
    "zstd": on_disk("texts.jsonl.zst", BYTES),
    "utf-16": on_disk("utf16.jsonl", BYTES),
    "jsonl-named-txt": on_disk("jsonl.txt", BYTES),
    "folder": on_disk("parts", BYTES),
    "glob": on_disk("parts/**/*.jsonl", BYTES),
    "many-files": on_disk("many", BYTES | {"steps": 5}),
    "bad-records": on_disk("bad.jsonl", BYTES, **SKIP),
    "chats": on_disk("chats.jsonl", LOCAL),
    "prompts": on_disk("pairs.jsonl", BYTES),
    # Tokens in files
    "tokens": on_disk("tokens.jsonl"),
    "tokens-labels": on_disk("labelled.jsonl"),
    "tokens-padded": on_disk("padded.jsonl"),
    "tokens-unused-column": on_disk("scored.parquet"),
    "tokens-empty-row": on_disk("empty-row.jsonl", **SKIP),
    "oversize-split": on_disk("labelled.jsonl", cut("split")),
    "oversize-truncate": on_disk("labelled.jsonl", cut("truncate")),
    "oversize-skip": on_disk("labelled.jsonl", cut("skip")),
    # Whole records, and blends by what records hold
    "records": on_disk("records.jsonl", field=None),
    "records-sizes-column": on_disk("records.jsonl", sizes="atoms"),
    "records-sizes-function": in_python(lambda data: data / "records.jsonl", sizes=atoms_of),
    "blend-by-column": Run(
        {name: {"data": "../data/scored.parquet", "weight": w} for name, w in [("a", 1), ("b", 2)]},
        {"blend": {"by": "score"}},
    ),
    "blend-by-function": Run(
        lambda data: {"a": data / "tokens.jsonl", "b": sf.Source(LABELLED, weight=2)},
        {"blend": {"by": cost_of}},
    ),
    # Python data
    "list-tokens": held(TOKENS),
    "list-empty-row": held(WITH_EMPTY),
    "list-labels": held(LABELLED),
    "list-labels-split": held(LABELLED, cut("split")),
    "list-loss-mask": held(MASKED),
    "list-classes": held(CLASSES),
    "list-extra-fields": held(EXTRAS),
    "list-strings": held(WORDS, BYTES),
    "list-texts": held(TEXTS, BYTES),
    "list-records": held(RECORDS),
    "list-other-field": held(RENAMED, field="ids"),
    "list-sizes-array": held(RECORDS, sizes=np.array([row["atoms"] for row in RECORDS])),
    "list-sizes-name": held(RECORDS, sizes="atoms"),
    "list-sizes-function": held(RECORDS, sizes=atoms_of),
    "list-labels-sizes-array": held(LABELLED, sizes=OwnStore.sizes),
    "numpy-tokens": in_python(lambda _: np.arange(1, 29).reshape(7, 4)),
    "numpy-floats": in_python(lambda _: np.arange(14).reshape(7, 2) / 4),
    "class": held(LABELLED, within=Rows),
    "class-fingerprint": in_python(lambda _: Rows(LABELLED, "rows-1")),
    "class-fingerprint-text": in_python(lambda _: Rows(TEXTS, "texts-1"), BYTES),
    "pandas-tokens": held(PLAIN, within=frame),
    "pandas-text": held(TEXTS, BYTES, within=frame),
    "pandas-records": held(RECORDS, within=frame, sizes="atoms"),
    "table-tokens": held(PLAIN, within=TABLE),
    "table-text": held(TEXTS, BYTES, within=TABLE),
    "table-records": held(RECORDS, within=TABLE, sizes="atoms"),
    # Hugging Face datasets
    "hf-tokens": held(PLAIN, within=dataset),
    "hf-labels": held(LABELLED, within=dataset),
    "hf-classes": held(CLASSES, within=dataset),
    "hf-text": held(TEXTS, BYTES, within=dataset),
    "hf-records": held(RECORDS, within=dataset),
    "hf-records-sizes": held(RECORDS, within=dataset, sizes="atoms"),
    "hf-tokens-sizes": held(COUNTED, within=dataset, sizes="length"),
    "hf-null-tokens": held([*PLAIN, {"input_ids": None}, PLAIN[0]], within=dataset, **SKIP),
    "hf-null-text": held([*TEXTS[:3], {"text": None}, *TEXTS[3:]], BYTES, within=dataset, **SKIP),
    "hf-shuffled-labels": in_python(lambda _: dataset(LABELLED).shuffle(seed=1)),
    "hf-shuffled-text": in_python(lambda _: dataset(TEXTS).shuffle(seed=1), BYTES),
    "hf-one-split": held(PLAIN, within=one_split),
    "hf-saved-labels": on_disk("hf-labels"),
    "hf-saved-text": on_disk("hf-records", BYTES, field="name"),
    "hf-saved-records": on_disk("hf-records", sizes="atoms"),
    "hf-saved-one-split": on_disk("hf-split"),
    # Other formats that are read in place
    "megatron": on_disk("megatron.idx"),
    "webdataset": on_disk("clips-*.tar"),
    "webdataset-sizes": on_disk("clips-*.tar", sizes="json.atoms"),
    "webdataset-sizes-function": in_python(lambda data: data / "clips-*.tar", sizes=caption_length),
    "webdataset-field": on_disk("clips-*.tar", BYTES, field="txt"),
    # Stores
    "episodes": on_disk("games", window=LATEST | {"journal": "../data/games-journal"}),
    "episodes-tokens": on_disk("rollouts", window=LATEST | {"journal": "../data/rollouts-journal"}),
    "store": held(TOKENS, within=OwnStore),
    "store-labels": held(LABELLED, within=OwnStore),
    "store-targets": held(LABELLED, cut("split"), within=CountingStore),
}

# Inputs whose samples have to differ from the release's. Their states are from the second epoch.
CORRECTED = {
    "file-classes": on_disk("classes.jsonl"),
    "file-loss-mask": on_disk("masked.jsonl"),
    "file-short-loss-mask": on_disk("short-mask.jsonl", **SKIP),
    "csv-unnamed-column": on_disk("smiles.csv", field=None),
    "lone-surrogate": on_disk("surrogate.jsonl", BYTES, **SKIP),
    "glob-matches-folder": on_disk("p/*.parquet", BYTES),
    "list-padded": held(PADDED),
    "hf-saved-padded": on_disk("hf-padded"),
    "list-text-and-tokens": held(BOTH, BYTES),
}


def complete(folder):
    """Add what git does not keep: a source of over 256 files, and times that the cache goes by."""
    (folder / "data/many").mkdir()
    for number in range(260):
        (folder / f"data/many/{number:03}.txt").write_text(f"n{number}")
    for path in [*(folder / "data").rglob("*"), *(folder / "cache").rglob("*")]:
        os.utime(path, (MODIFIED, MODIFIED))
    return folder


def copy_to(folder):
    """Return a copy of all that the release left, in which runs may write."""
    return complete(
        shutil.copytree(STORED, folder / "release", ignore=shutil.ignore_patterns("manual"))
    )


def recipe_of(name, folder):
    run = (RUNS | CORRECTED)[name]
    if run.has_file:
        return sf.Recipe.load(folder / f"recipes/{name}.yaml")
    sources = run.sources(folder / "data")
    return sf.Recipe(sources=sources, cache=folder / "cache", **USUAL | run.settings)


def stored(name):
    """Return the `state`, the steps `before` and `after` it, and the latter's `packed` digests."""
    return json.loads((STORED / ("runs.json" if name in RUNS else "corrected.json")).read_bytes())[
        name
    ]


def packing_feed(recipe):
    return sf.Feed(recipe, sf.Layout(128, packed=True))


def plain(value):
    """Return a batch as JSON values. An array keeps its type, as {"int64": [...]}."""
    if isinstance(value, dict):
        return {
            k: [Path(url).name for url in v] if k == "__url__" else plain(v)
            for k, v in value.items()
        }
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, np.ndarray | np.generic):
        return {str(value.dtype): value.tolist()}
    return {"bytes": value.decode()} if isinstance(value, bytes) else value


def described(step):
    return {
        "index": step.index,
        "samples": [[s.source, s.row, s.start, s.stop, s.epoch] for s in step.samples],
        "tokens": step.tokens,
        "targets": step.targets,
        "bad_records": sum(v for k, v in step.metrics.items() if k.startswith("bad_records/")),
        "batches": [plain(batch.data) for batch in step.batches],
    }


def digests(steps):
    """Return a digest for each field of the batches, over all the steps."""
    fields = {}
    for data in (plain(batch.data) for step in steps for batch in step.batches):
        for key, value in (data if isinstance(data, dict) else {"samples": data}).items():
            fields.setdefault(key, []).append(value)
    return {
        key: hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:8]
        for key, values in fields.items()
    }
