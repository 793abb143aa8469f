"""Indexing chats, masks and all, against `datasets.map` over `apply_chat_template`.

python benchmarks/chats.py [--chats 20000]

Each run is a new process with an empty cache. Its clock starts once the imports are done.
A cell has seconds on the wall and, in brackets, of CPU.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN = Path(sys.prefix, "trl/trl/chat_templates/qwen3.jinja")  # `make test` puts TRL there


def write_chats(path, count):
    """One to four exchanges, of words from Python's help."""
    words, chance = " ".join(topics.values()).split(), random.Random(0)

    def message(role, most):
        start = chance.randrange(len(words) - most)
        return {"role": role, "content": " ".join(words[start : start + chance.randint(5, most)])}

    with path.open("w") as file:
        for _ in range(count):
            turns = [("user", 60), ("assistant", 250)] * chance.randint(1, 4)
            print(json.dumps({"messages": [message(*turn) for turn in turns]}), file=file)


def clocks():
    """Seconds on the wall, and of CPU in this process and its children."""
    return np.array([time.perf_counter(), sum(os.times()[:4])])


def by_stepfeed(data, template, cache):
    import stepfeed as sf

    for module in ("sources.source", "indexing.index", "readers.json", "tokenization.answered"):
        import_module(f"stepfeed.{module}")  # it would wait until they are needed

    keys = {"tokenizer": TOKENIZER, "chat_template": template, "cache": cache}
    recipe, start = sf.Recipe(sources={"s": data}, samples_per_step=64, **keys), clocks()
    sf.index(recipe)
    return (clocks() - start).tolist(), sf.forecast(recipe).tokens


def by_datasets(data, template, cache, processes):
    import datasets
    from transformers import PreTrainedTokenizerFast

    datasets.disable_progress_bars()
    tokenizer, start = PreTrainedTokenizerFast.from_pretrained(TOKENIZER), clocks()
    source = template and Path(template).read_text()

    def tokenize(chats):
        ids = tokenizer.apply_chat_template(chats, chat_template=source, return_dict=False)
        return {"input_ids": ids}

    mapped = datasets.Dataset.from_json(data, cache_dir=cache).map(
        tokenize,
        input_columns="messages",
        remove_columns="messages",
        batched=True,
        num_proc=processes,
    )
    return (clocks() - start).tolist(), sum(map(len, mapped["input_ids"]))


def measure(function, data, template, *more):
    with tempfile.TemporaryDirectory() as cache:
        call = json.dumps([function.__name__, str(data), template, cache, *more])
        printed = subprocess.check_output([sys.executable, __file__, "--call", call])
    return json.loads(printed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=int, default=20_000)
    parser.add_argument("--template", type=Path, default=QWEN, help="the second one to try")
    parser.add_argument("--call", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.call:
        name, *arguments = json.loads(options.call)
        print(json.dumps(globals()[name](*arguments)))
        return
    cores = len(os.sched_getaffinity(0))
    print(f"| template | tokens | stepfeed, s | `map`, s | `map` in {cores} processes, s |")
    print("| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        write_chats(data := Path(folder, "chats.jsonl"), options.chats)
        for name, template in (("its own", None), (options.template.stem, str(options.template))):
            runs = [measure(by_stepfeed, data, template)]
            runs += [measure(by_datasets, data, template, count) for count in (None, cores)]
            [tokens] = {tokens for _, tokens in runs}  # all three agree
            cells = (f"{wall:.1f} ({cpu:.1f})" for (wall, cpu), _ in runs)
            print(f"| {name} | {tokens:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
