"""The first step and a resume, with a million samples and with a billion.

    python benchmarks/billion.py [--folder DISK]

Each figure comes from a new process, with warm caches. Linux only; needs 1 GB of disk.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

COUNTS = {"a million": 10**6, "a billion": 10**9}
STEPS_BEFORE_RESUME = 2000
TURNS = 5


class SyntheticStore:
    """Its sizes lie in a file, a byte each. Its tokens are made up as they are read."""

    def __init__(self, path):
        self.sizes = np.memmap(path, np.uint8, "r")
        self.fingerprint = path.name

    def __len__(self):
        return len(self.sizes)

    def read(self, rows):
        return [np.full(self.sizes[row], row % 50_000) for row in rows.tolist()]


def write_sizes(path, count):
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        for _ in range(count // 10**6):
            rng.integers(2, 256, 10**6, np.uint8).tofile(file)


def make_feed(path):
    import stepfeed as sf

    source = sf.Source(SyntheticStore(path), epochs=10)
    recipe = sf.Recipe(sources={"s": source}, tokens_per_step=2**16, cache=path.parent / "cache")
    return sf.Feed(recipe, sf.Layout(8192, packed=True))


def time_one_step(path, resume):
    """Return seconds with the imports and without them, and megabytes of anonymous memory."""
    began = time.perf_counter()
    next(iter(make_feed(path.with_name("tiny"))))  # loads the modules and the kernels
    loaded = time.perf_counter()
    feed = make_feed(path)
    if resume:
        feed.load_state_dict(json.loads(path.with_suffix(".json").read_text()))
    next(iter(feed))
    ended = time.perf_counter()
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return ended - began, ended - loaded, int(status["RssAnon"].split()[0]) / 1000


def in_new_process(path, resume):
    command = [sys.executable, __file__, "--time", str(path), *["--resume"] * resume]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def compare(folder):
    (folder / "tiny").write_bytes(bytes([100] * 1000))
    surveys = {}
    for name, count in COUNTS.items():
        write_sizes(folder / name, count)
        began = time.perf_counter()
        feed = make_feed(folder / name)
        surveys[name] = time.perf_counter() - began
        feed.seek(STEPS_BEFORE_RESUME)
        (folder / f"{name}.json").write_text(json.dumps(feed.state_dict()))
    print("| | samples | with imports | after imports | anonymous memory |")
    print("| --- | --- | --- | --- | --- |")
    for case, resume in (("first step", False), ("resume", True)):
        turns = [[in_new_process(folder / name, resume) for name in COUNTS] for _ in range(TURNS)]
        best = np.min(turns, axis=0)
        for name, (whole, own, memory) in zip(COUNTS, best, strict=True):
            print(
                f"| {case} | {name} | {whole:.2f} s ({whole / best[0, 0]:.2f}x) "
                f"| {own * 1000:.1f} ms ({own / best[0, 1]:.2f}x) | {memory:.0f} MB |"
            )
    print(f"\nThe one pass over a billion sizes, at first use, took {surveys['a billion']:.0f} s.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder")
    parser.add_argument("--time", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--resume", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.time:
        print(json.dumps(time_one_step(arguments.time, arguments.resume)))
        return
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        compare(Path(scratch))


if __name__ == "__main__":
    main()
