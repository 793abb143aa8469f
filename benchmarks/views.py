"""What `where`, `holdout` and `concat` cost.

    python benchmarks/views.py {where,billion,concat} [--rows N] [--folder DISK]

Times are CPU seconds. Linux only. `where` needs 2 GB of disk, and `billion` 100 MB.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
from sized_store import SizedStore

import stepfeed as sf

TURNS = 5
EOS = 50256


def seconds(work, *arguments):
    began = time.process_time()
    work(*arguments)
    return time.process_time() - began


class ScoredStore(SizedStore):
    def __init__(self, rows):
        rng = np.random.default_rng(0)
        super().__init__(rng.integers(2, 2048, rows, np.int32))
        self.scores = rng.random(rows, np.float32)

    def column(self, name):
        return self.scores if name == "score" else None


def where(folder, rows=10**8):
    """The time to the first step, with a threshold that is new, and then again."""
    store = ScoredStore(rows)

    def start(threshold=None):
        source = sf.Source(store, where=threshold and f"score >= {threshold}")
        recipe = sf.Recipe(sources={"s": source}, tokens_per_step=2**16, cache=folder)
        next(iter(sf.Feed(recipe, collate=len)))

    start()
    print(f"The first filter, which caches the field and the sizes: {seconds(start, 0.3):.1f} s\n")
    print("| kept | np.flatnonzero | a new threshold adds | a later start | without `where` |")
    print("| --- | --- | --- | --- | --- |")
    for kept in (0.01, 0.1, 0.5, 0.9):
        turns = [
            (
                seconds(lambda x: np.flatnonzero(store.scores >= x), threshold),
                seconds(start, threshold),
                seconds(start, threshold),
                seconds(start),
            )
            for threshold in (1 - kept + turn * 1e-6 for turn in range(TURNS))
        ]
        peer, new, later, plain = 1000 * np.min(turns, axis=0)
        print(
            f"| {kept:.0%} | {peer:.0f} ms | {new - plain:.0f} ms ({(new - plain) / peer:.1f}x) "
            f"| {later:.1f} ms | {plain:.1f} ms |"
        )


class ComputedStore:
    """Its sizes and tokens are made up as they are asked for, so all memory is stepfeed's."""

    def __init__(self, rows):
        self.rows, self.fingerprint = rows, f"computed {rows}"

    def __len__(self):
        return self.rows

    def sizes(self, rows):
        return (rows * 40503 & 1023) + 2

    def read(self, rows):
        return [np.full(size, 7) for size in self.sizes(rows)]


VIEWS = {
    "holdout": {"holdout": 0.001},
    "concat": {"oversize": "concat"},
    "both": {"holdout": 0.001, "oversize": "concat"},
}


def one_start(folder, rows, view):
    """Return the time to the first step, after imports, and the process's peak megabytes."""

    def start(count):
        sources, keys = {"s": ComputedStore(count)}, VIEWS[view]
        recipe = sf.Recipe(
            sources=sources, tokens_per_step=2**16, max_length=2048, cache=folder, **keys
        )
        next(iter(sf.Feed(recipe, sf.Layout(8192, packed=True))))

    start(1000)  # loads the modules and the kernels
    taken = seconds(start, rows)
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return taken, int(status["VmHWM"].split()[0]) / 1000


def billion(folder, rows=10**9):
    """Each start is a new process. Peak memory counts mapped files too."""

    def in_new_process(count, view):
        command = [sys.executable, __file__, "billion", "--folder", folder, "--rows", str(count)]
        return json.loads(subprocess.check_output([*command, "--start", view]))

    print("| | rows | first start | peak memory | cached start | peak memory |")
    print("| --- | --- | --- | --- | --- | --- |")
    for view in VIEWS:
        in_new_process(1000, view)  # compiles the kernels
        for count in (rows // 100, rows):
            first, first_peak = in_new_process(count, view)
            later, peak = np.min([in_new_process(count, view) for _ in range(2)], axis=0)
            print(
                f"| {view} | {count:,} | {first:.1f} s | {first_peak:.0f} MB "
                f"| {later * 1000:.1f} ms | {peak:.0f} MB |"
            )


def nanogpt_batches(path, rows, width, rng, remaps):
    """Random slices of a memmap, stacked. NumPy stands in for torch, which takes longer."""
    data = np.memmap(path, np.uint16, "r")
    while True:
        if remaps:  # as nanoGPT does for every batch, to bound its memory
            data = np.memmap(path, np.uint16, "r")
        firsts = rng.integers(len(data) - width, size=rows).tolist()
        inputs = np.stack([data[i : i + width].astype(np.int64) for i in firsts])
        yield inputs, np.stack([data[i + 1 : i + 1 + width].astype(np.int64) for i in firsts])


def concat(folder, rows=2 * 10**5):
    """Millions of tokens a second, from documents of about 1,000 tokens, with no workers."""
    rng, path = np.random.default_rng(0), folder / "train.bin"
    tokens = rng.integers(0, EOS, rows * 1000, np.uint16)
    tokens[rng.integers(len(tokens), size=rows)] = EOS
    tokens.tofile(path)
    cases = {
        "concat": {},
        "with `holdout`": {"holdout": 0.001},
        "with `separate_documents`": {"separate_documents": True},
    }
    print(f"| a step | nanoGPT's way | the same, mapped once | {' | '.join(cases)} |")
    print("| --- " * (len(cases) + 3) + "|")
    for micro, height, width in [(40, 12, 1024), (4, 8, 4096), (1, 64, 256), (1, 12, 1024)]:
        steps = max(2 * 10**7 // (size := micro * height * width), 1)
        feeds = [
            (nanogpt_batches(path, height, width, rng, remaps), steps * micro)
            for remaps in (True, False)
        ]
        for keys in cases.values():
            source = sf.Source(path, dtype="uint16", eos=EOS, epochs=100, **keys)
            cut = {"max_length": width, "oversize": "concat", "cache": folder / "cache"}
            recipe = sf.Recipe(sources={"s": source}, samples_per_step=micro * height, **cut)
            layout = sf.Layout(height * width, packed="separate_documents" in keys)
            feeds.append((iter(sf.Feed(recipe, layout)), steps))
        turns = [
            [seconds(all, islice(feed, count)) for feed, count in feeds] for _ in range(TURNS + 1)
        ]
        rates = steps * size / 1e6 / np.min(turns, axis=0)
        cells = " | ".join(f"{rate:.0f} ({rate / rates[1]:.1f}x)" for rate in rates)
        print(f"| {micro} x {height} x {width} | {cells} |")


def main():
    benchmarks = {"where": where, "billion": billion, "concat": concat}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--rows", type=int)
    parser.add_argument("--folder")
    parser.add_argument("--start", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.start:
        print(json.dumps(one_start(arguments.folder, arguments.rows, arguments.start)))
        return
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        benchmarks[arguments.benchmark](Path(scratch), *filter(None, [arguments.rows]))


if __name__ == "__main__":
    main()
