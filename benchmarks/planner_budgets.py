"""The planner under several limits: beside first-fit decreasing, and on random plans.

python benchmarks/planner_budgets.py quality [--first-seed N]
python benchmarks/planner_budgets.py limits [--plans 100000] [--first-seed N]
python benchmarks/planner_budgets.py speed
"""

import argparse
import itertools
import sys
import time
from pathlib import Path

import numpy as np

import stepfeed as sf

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from batching.budget_checks import (
    FIRST_FIT_KEYS,
    WORKLOADS,
    check_random_plan,
    first_fit_decreasing,
    score,
    text_and_patches,
)


def quality(first_seed: int) -> None:
    """Compare with the best of three first-fits: that with the fewest slots, then the quickest.

    The last column counts the plans that any of the three beats in time, even with more slots.
    """
    print(
        "| samples | layout | plans | micro-batches | lock-step time | more | slower | than any |"
    )
    print("| --- | --- | --- | --- | --- | --- | --- | --- |")
    for name, packed in itertools.product(WORKLOADS, (True, False)):
        ours, theirs, beaten = [], [], 0
        for count, seed in itertools.product((64, 256, 1024), range(first_seed, first_seed + 3)):
            text, patches, layout = text_and_patches(name, count, seed, packed)
            peers = [first_fit_decreasing(text, patches, layout, key) for key in FIRST_FIT_KEYS]
            for ranks in (1, 2, 8, 32):
                plan = sf.plan_step(text, layout, ranks, extra_sizes={"patches": patches})
                bins = [micro.indices for rank in plan for micro in rank if not micro.filler]
                ours.append(score(bins, text, layout, ranks))
                scores = [score(each, text, layout, ranks) for each in peers]
                theirs.append(min(scores))
                beaten += any(time * (1 + 1e-9) < ours[-1][1] for _, time in scores)
        ratios = np.array(ours) / theirs
        cells = [f"{each.mean():.3f} (worst {each.max():.3f})" for each in ratios.T]
        cells += map(str, [*(ratios > 1 + 1e-9).sum(axis=0), beaten])
        print(
            f"| {name} | {'packed' if packed else 'padded'} | {len(ratios)}",
            *cells,
            sep=" | ",
            end=" |\n",
        )


def limits(first_seed: int, plans: int) -> None:
    for seed in range(first_seed, first_seed + plans):
        check_random_plan(seed)
    print(f"{plans:,} random plans from seed {first_seed:,}: no micro-batch is over a limit")


def speed() -> None:
    print("| samples | layout | CPU ms | times the plan on text alone |\n| --- | --- | --- | --- |")
    for count, packed in itertools.product((256, 1024, 8192), (True, False)):
        text, patches, layout = text_and_patches("captions", count, 0, packed)
        both = _seconds(text, layout, {"patches": patches})
        alone = _seconds(text, sf.Layout(layout.max_tokens, packed=packed), None)
        kind = "packed" if packed else "padded"
        print(f"| {count:,} | {kind} | {both * 1e3:,.0f} | {both / alone:,.0f} |")


def _seconds(text: np.ndarray, layout: sf.Layout, extra_sizes: dict | None) -> float:
    times = []
    for _ in range(3):
        start = time.process_time()
        sf.plan_step(text, layout, 8, extra_sizes=extra_sizes)
        times.append(time.process_time() - start)
    return min(times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["quality", "limits", "speed"])
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--plans", type=int, default=100_000)
    arguments = parser.parse_args()
    if arguments.what == "quality":
        quality(arguments.first_seed)
    elif arguments.what == "limits":
        limits(arguments.first_seed, arguments.plans)
    else:
        speed()
