"""Starting a feed over 100,000 small files that are already indexed.

    python benchmarks/startup_many_files.py

The peer only lists the files and asks for their sizes and times, as any check for changes must.
"""

import glob
import os
import tempfile
import time
from pathlib import Path

import stepfeed as sf

FILES, FILES_A_FOLDER = 100_000, 1000


def write_corpus(folder):
    for number in range(FILES):
        path = folder / f"{number // FILES_A_FOLDER:03}" / f"{number:06}.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f'{{"text": "document number {number}"}}\n')


def seconds(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def main():
    with tempfile.TemporaryDirectory() as scratch:
        write_corpus(data := Path(scratch, "data"))
        recipe = sf.Recipe(
            sources={"s": data}, tokenizer="bytes", tokens_per_step=4096, cache=Path(scratch, "c")
        )
        runs = (
            lambda: next(iter(sf.Feed(recipe))),
            lambda: [os.stat(name) for name in glob.glob(f"{data}/**", recursive=True)],  # noqa: PTH116, PTH207
        )
        building = seconds(runs[0])
        ours, peer = map(min, zip(*([seconds(run) for run in runs] for _ in range(4)), strict=True))
    print("| indexing, s | starting again, s | `glob` and `stat` alone, s |\n| --- | --- | --- |")
    print(f"| {building:.0f} | {ours:.2f} ({ours / peer:.1f}x) | {peer:.2f} |")


if __name__ == "__main__":
    main()
