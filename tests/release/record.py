"""Stores the runs of `runs.py` and the manual's code, as the first release gives them.

It has to run on the release's code, never on today's. From the repository's root:

    git worktree add /tmp/release-1 5c9ed84
    PYTHONPATH=/tmp/release-1/src:tests .venv/bin/python -m release.record

That replaces all of tests/stored/release-1. Do it to add a run, never to make a test pass.
"""

import gzip
import io
import json
import runpy
import shutil
import struct
import subprocess
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers
from release import runs
from release.runs import CORRECTED, RECORDS, RUNS, STORED, TABLE, TEXTS, TOKENS, WORDS
from ruamel.yaml import YAML

import stepfeed as sf

COMMIT = "5c9ed84"
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def table(delimiter):
    return "".join(f"{a}{delimiter}{b}\n" for a, b in [("id", "text"), *enumerate(WORDS)])


def parquet(rows):
    pq.write_table(TABLE(rows), file := io.BytesIO())
    return file.getvalue()


def arrow(rows):
    with pa.ipc.new_file(file := io.BytesIO(), TABLE(rows).schema) as writer:
        writer.write_table(TABLE(rows))
    return file.getvalue()


def tar(rows):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as shard:
        for row in rows:
            for suffix, text in {"json": json.dumps(RECORDS[row]), "txt": WORDS[row]}.items():
                entry = tarfile.TarInfo(f"{row}.{suffix}")
                entry.size = len(text.encode())
                shard.addfile(entry, io.BytesIO(text.encode()))
    return file.getvalue()


def megatron_index():
    lengths = np.array([len(ids) for ids in TOKENS], "<i4")
    places = (np.cumsum(lengths, dtype="<i8") - lengths) * 2
    edges = np.arange(len(TOKENS) + 1, dtype="<i8")
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, len(TOKENS), len(edges))
    return header + lengths.tobytes() + places.tobytes() + edges.tobytes()


def tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    made = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens(["<end>"])
    return made.to_str()


def files():
    short = [
        row | {"loss_mask": row["loss_mask"][1:]} if number in (1, 4) else row
        for number, row in enumerate(runs.MASKED)
    ]
    surrogates = [
        row | {"title": "cut \ud83c" if n in (1, 4) else "whole"} for n, row in enumerate(TEXTS)
    ]
    smiles = ["CCO", "CCN", "CCC", "CO", "CN", "C=O", "C#N"]
    return {
        "texts.jsonl": jsonl(TEXTS),
        "texts.json": json.dumps(TEXTS, indent=1),
        "texts.csv": table(","),
        "titled.csv": "Some animals\n\n" + table(";"),
        "texts.tsv": table("\t"),
        **{f"notes/{n}.txt": f"{WORDS[n]}\n{n}\n" for n in range(4)},
        "prose.txt": "ant\nbee\n\ncafé\n\n\ndog\neel\n\nfox\n\ngnu\n",
        "texts.parquet": parquet(TEXTS),
        "texts.arrow": arrow(TEXTS),
        "texts.jsonl.gz": gzip.compress(jsonl(TEXTS).encode(), mtime=0),
        "texts.jsonl.zst": pa.compress(jsonl(TEXTS).encode(), "zstd", asbytes=True),
        "utf16.jsonl": "".join(f'{{"text": "{word}"}}\r\n' for word in WORDS).encode("utf-16"),
        "jsonl.txt": jsonl(TEXTS),
        "parts/a.jsonl": jsonl(TEXTS[:3]),
        "parts/more/b.jsonl": jsonl(TEXTS[3:]),
        "bad.jsonl": jsonl(TEXTS[:2]) + '{"text": null}\n{"text": \n{"id": 1}\n' + jsonl(TEXTS[2:]),
        "chats.jsonl": jsonl(runs.CHATS),
        "tokenizer/tokenizer.json": tokenizer(),
        "tokenizer/tokenizer_config.json": json.dumps(
            {"eos_token": "<end>", "chat_template": TEMPLATE}
        ),
        "pairs.jsonl": jsonl(runs.PAIRS),
        "tokens.jsonl": jsonl(runs.PLAIN),
        "labelled.jsonl": jsonl(runs.LABELLED),
        "padded.jsonl": jsonl(runs.PADDED),
        "scored.parquet": parquet(runs.SCORED),
        "empty-row.jsonl": jsonl({"input_ids": ids} for ids in runs.WITH_EMPTY),
        "records.jsonl": jsonl(RECORDS),
        "megatron.idx": megatron_index(),
        "megatron.bin": np.concatenate(TOKENS).astype("<u2").tobytes(),
        "clips-0.tar": tar(range(4)),
        "clips-1.tar": tar(range(4, 8)),
        # For CORRECTED
        "classes.jsonl": jsonl(runs.CLASSES),
        "masked.jsonl": jsonl(runs.MASKED),
        "short-mask.jsonl": jsonl(short),
        "smiles.csv": ",smiles\n" + "".join(f"{n},{each}\n" for n, each in enumerate(smiles)),
        "surrogate.jsonl": jsonl(surrogates),
        "p/2023.parquet": parquet(TEXTS[:5]),
        "p/2024.parquet/part-0.parquet": parquet(TEXTS[5:7]),
        "p/2024.parquet/part-1.parquet": parquet(TEXTS[7:]),
    }


def game(number):
    return {"board": np.full((3, 2), number, "int8"), "outcome": [number / 2, 0.0, 1.0]}


def rollout(number):
    rows = [runs.MASKED[(number + n) % len(TOKENS)] for n in range(3)]
    columns = {key: [row[key] for row in rows] for key in rows[0]}
    return columns | {"reward": [number / 2, 0.0, 1.0]}


def play(name, path, episode, folder):
    """Append while a run goes on, so that only the journal can tell where its windows end."""
    log = sf.EpisodeLog(folder / "data" / path)
    log.extend([episode(number) for number in range(4)])
    for step in sf.Feed(runs.recipe_of(name, folder)):
        if step.index % 2:
            log.extend([episode(log.episode_count() + n) for n in range(2)])
    log.finish()


def write_inputs(folder):
    data = folder / "data"
    for name, content in files().items():
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        (data / name).write_bytes(content.encode() if isinstance(content, str) else content)
    runs.dataset(runs.LABELLED).save_to_disk(data / "hf-labels")
    runs.dataset(RECORDS).save_to_disk(data / "hf-records")
    runs.dataset(runs.PADDED).save_to_disk(data / "hf-padded")
    runs.one_split(runs.PLAIN).save_to_disk(data / "hf-split")
    (folder / "recipes").mkdir()
    for name, run in (RUNS | CORRECTED).items():
        if run.has_file:
            recipe = {"format": 1, "cache": "../cache"} | runs.USUAL | run.settings
            YAML().dump(recipe | {"sources": run.sources}, folder / f"recipes/{name}.yaml")
    play("episodes", "games", game, folder)
    play("episodes-tokens", "rollouts", rollout, folder)


def record(name, folder, epoch):
    """Run to the end, and keep the state of the first step that ends within `epoch`."""
    recipe = runs.recipe_of(name, folder)
    steps = list(sf.Feed(recipe))
    at = next(
        n
        for n in range(1, len(steps))
        if steps[n - 1].samples[-1].epoch == steps[n].samples[0].epoch == epoch
    )
    return {
        "state": steps[at - 1].state,
        "before": [runs.described(step) for step in steps[:at]],
        "after": [runs.described(step) for step in steps[at:]],
        "packed": runs.digests(list(runs.packing_feed(recipe))[at:]),
    }


def as_json(value, depth=0):
    """Give each state and each step a line."""
    indent = "\n" + " " * (depth + 1)
    if depth < 2:
        parts = (f"{indent}{json.dumps(k)}: {as_json(v, depth + 1)}" for k, v in value.items())
        return "{" + ",".join(parts) + indent[:-1] + "}"
    if isinstance(value, list) and depth == 2:
        return "[" + ",".join(indent + as_json(step, 3) for step in value) + indent[:-1] + "]"
    return json.dumps(value, separators=(",", ":"))


def write_manual(release, folder):
    docs = runpy.run_path(str(release / "tests/project/test_docs.py"))
    folder.mkdir()
    for page in docs["PAGES"]:
        if script := docs["script_of"](page):
            (folder / f"{page.stem}.txt").write_bytes(script.encode())


def main():
    release = Path(sf.__file__).parents[2]
    edits = ["git", "-C", release, "diff", "--quiet", COMMIT, "--", "src", "docs", "README.md"]
    if subprocess.run(edits).returncode:
        raise SystemExit(f"{release} is not at {COMMIT}: see this file's docstring")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_inputs(folder)
        runs.complete(folder)
        for file, names, epoch in [("runs.json", RUNS, 0), ("corrected.json", CORRECTED, 1)]:
            records = {name: record(name, folder, epoch) for name in names}
            (folder / file).write_text(as_json(records) + "\n")
        write_manual(release, folder / "manual")
        (folder / ".gitattributes").write_text("* -text\n")
        shutil.rmtree(STORED, ignore_errors=True)
        shutil.copytree(
            folder, STORED, ignore=shutil.ignore_patterns("*.lock", "reserve", "many", "scratch")
        )


if __name__ == "__main__":
    main()
