"""How a step's time grows with the number of files and of sources, in Megatron pairs.

    python benchmarks/feed_many_files.py

A pair takes two mappings, so the last cases have more than Linux's usual limit of 65,530 allows.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
from feed_corpus import make_lengths, write_pair

import stepfeed as sf

# Sources, and the pairs in each.
CASES = [(1, 2000), (2000, 1), (1, 8192), (1, 8300), (1, 16_000), (1, 17_000), (40, 1000)]


def step_time(sources):
    """Return the best of five turns, after enough steps to have opened nearly every file."""
    recipe = sf.Recipe(sources=sources, tokens_per_step=2**18, steps=10**6)
    steps, times = iter(sf.Feed(recipe, sf.Layout(8192, packed=True))), []
    for count in (150, 10, 10, 10, 10, 10):
        began = time.process_time()
        for _ in range(count):
            next(steps)
        times.append((time.process_time() - began) / count)
    return min(times)


def main():
    print("| sources | pairs in each | ms a step | against the first |\n| --- | --- | --- | --- |")
    rng, first = np.random.default_rng(0), None
    with tempfile.TemporaryDirectory() as scratch:
        pairs = [Path(scratch, f"{k}.idx") for k in range(max(map(np.prod, CASES)))]
        for pair in pairs:
            write_pair(pair.with_suffix(""), make_lengths(200, 2000, 8192, rng), rng)
        for count, each in CASES:
            seconds = step_time({str(k): pairs[k * each : (k + 1) * each] for k in range(count)})
            first = first or seconds
            print(f"| {count:,} | {each:,} | {seconds * 1e3:.1f} | {seconds / first:.1f}x |")


if __name__ == "__main__":
    main()
