"""The time, memory and page size of a forecast, as the run grows a hundredfold.

python benchmarks/forecast.py
"""

import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from sized_store import SizedStore

import stepfeed as sf

RAMP = {"type": "piecewise", "interpolate": True}


def measure(samples, samples_per_step, ramped):
    random, steps = np.random.default_rng(0), samples // samples_per_step
    weights = [RAMP | {"points": {0: 1, steps: 3}} if ramped else 1, 1, 1]
    sources = {
        str(mean): sf.Source(SizedStore(random.geometric(1 / mean, 10**6)), weight=weight)
        for mean, weight in zip((50, 500, 5000), weights, strict=True)
    }
    recipe = sf.Recipe(
        sources=sources,
        samples_per_step=samples_per_step,
        steps=steps,
        max_length=4096,
        oversize="split",
        lr={"type": "cosine", "start_lr": 1e-3, "stop_lr": 1e-5},
    )
    layout = sf.Layout(8192, packed=True)
    sf.forecast(recipe, layout, 8, steps=2)  # loads the kernels
    began = time.perf_counter()
    run = sf.forecast(recipe, layout, 8)
    seconds = time.perf_counter() - began
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    with tempfile.TemporaryDirectory() as folder:
        run.write_html(page := Path(folder) / "run.html")
        return run.steps, seconds, megabytes, page.stat().st_size / 1e6


if __name__ == "__main__":
    print("| samples | steps | weights | seconds | peak memory, MB | page, MB |")
    print("| --- | --- | --- | --- | --- | --- |")
    for case in [
        (10**6, 1000, False),
        (10**8, 1000, False),
        (10**8, 32, False),
        (10**8, 1000, True),
    ]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            steps, seconds, megabytes, page = fresh.submit(measure, *case).result()
        weights = "new at each step" if case[2] else "constant"
        figures = f"{seconds:.1f} | {megabytes:.0f} | {page:.2f}"
        print(f"| {case[0]:,} | {steps:,} | {weights} | {figures} |")
