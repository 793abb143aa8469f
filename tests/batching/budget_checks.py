"""Random plans under several limits, and a plain first-fit decreasing in two dimensions."""

import numpy as np
from batching.plan_checks import check_plan, time_of

import stepfeed as sf

WORKLOADS = ("captions", "documents", "uniform", "opposed", "small")
FIRST_FIT_KEYS = (np.maximum, np.add, lambda text, patches: text)


def used(sizes, is_padded):
    return len(sizes) * max(sizes) if is_padded else sum(sizes)


def check_extras(plan, layout, extra_sizes, buckets=None, groups=None):
    homes = {}
    for micro in (micro for rank in plan for micro in rank):
        members = micro.members.tolist()
        for name, limit in (layout.extra_limits or {}).items():
            sizes = [extra_sizes[name][member] for member in members]
            assert used(sizes, name in layout.padded_extras) <= limit
        assert buckets is None or len({buckets[member] for member in members}) == 1
        for index in micro.indices.tolist() if groups is not None else ():
            assert homes.setdefault(groups[index], micro) is micro


def check_random_plan(seed):
    """Plan a step under a random choice of every setting, and check all that must hold."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    count, together = int(rng.integers(pick(8, 40, 40, 120))), pick(1, 1, 1, 2, 3)
    round_to, packed = pick(1, 1, 2, 8), pick(True, False)
    longest = round_to * int(rng.integers(1, 40))
    budget = longest * together * pick(1, 1, 2, 7) + pick(0, 3)
    limits = {name: together * int(rng.integers(1, 200)) for name in "abc"[: pick(0, 1, 1, 2, 3)]}
    widest = longest * together if packed else longest
    layout = sf.Layout(
        pick(budget, budget, budget, 10**12),
        packed=packed,
        max_samples=pick(None, None, together + int(rng.integers(6))),
        round_to=round_to,
        count_multiple=pick(1, 1, 2, 3),
        widths=pick(None, None, [widest], [round_to, longest, widest]),
        quadratic_cost=pick(0, 1 / 24576, 0.5),
        extra_limits=limits,
        padded_extras=[name for name in limits if pick(False, False, True)],
    )

    def sizes(most):
        drawn = (rng.random(count) ** pick(0.2, 1, 4) * (most + 1)).astype(int)
        return (drawn * (rng.random(count) < pick(1, 1, 0.5))).tolist()

    lengths, ranks = sizes(longest), pick(1, 2, 3, 8)
    extra_sizes = {name: sizes(limit // together) for name, limit in limits.items()}
    groups = rng.permutation(count) // together
    labels = rng.integers(pick(2, 3, 20), size=count)[groups].tolist()
    buckets = pick(None, labels) if limits else labels
    groups = groups.tolist() if together > 1 else None
    plan = sf.plan_step(
        lengths, layout, ranks, extra_sizes=extra_sizes, buckets=buckets, groups=groups
    )
    check_plan(plan, lengths, layout, ranks)
    check_extras(plan, layout, extra_sizes, buckets, groups)
    return plan


def text_and_patches(name, count, seed, packed):
    """Return both sizes of each sample, and a layout that caps both."""
    rng, limit = np.random.default_rng([seed, count, WORKLOADS.index(name)]), 1024
    if name == "captions":
        text, patches = rng.lognormal(5, 0.8, count), rng.choice([64, 144, 256, 576], count)
    elif name == "documents":  # half have no image
        text = rng.lognormal(5.3, 0.9, count)
        patches = rng.lognormal(5.7, 0.7, count) * (rng.random(count) < 0.5)
    elif name == "uniform":
        text, patches = rng.uniform(1, 600, (2, count))
    elif name == "opposed":  # the more text, the fewer patches
        text = rng.uniform(1, 500, count)
        patches = 500 - text + rng.normal(0, 30, count)
    else:
        text, patches = rng.lognormal(3.3, 0.7, (2, count))
    text, patches = np.clip(text, 1, limit).astype(int), np.clip(patches, 0, limit).astype(int)
    return text, patches, sf.Layout(limit, packed=packed, extra_limits={"patches": limit})


def first_fit_decreasing(text, patches, layout, key):
    bins = []
    counts, tokens, images = np.zeros((3, len(text)), int)
    for item in np.argsort(-key(text, patches), kind="stable"):
        grown = tokens + text[item] if layout.packed else np.maximum(tokens, text[item])
        fits = grown * (1 if layout.packed else counts + 1) <= layout.max_tokens
        at = (fits & (images + patches[item] <= layout.extra_limits["patches"])).argmax()
        bins += [[]] if at == len(bins) else []
        bins[at].append(item)
        counts[at], tokens[at], images[at] = counts[at] + 1, grown[at], images[at] + patches[item]
    return bins


def score(bins, text, layout, ranks):
    """Return the slots, and the lock-step time when bins of like time share a slot."""
    times = sorted((time_of(text[each], layout) for each in bins), reverse=True)
    return -(-len(bins) // ranks), sum(times[::ranks])
