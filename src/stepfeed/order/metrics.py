"""How far each source has come, as of one step."""

import numpy as np

from stepfeed.order.cursor import MEASURE, SAMPLES, StepRange
from stepfeed.order.samplers.windows import WindowView, open_window


def windows_of(step: StepRange) -> dict[str, WindowView]:
    """Return the newest window of each windowed source that the step drew from."""
    positions = step.after.given[:, SAMPLES]
    drew = np.flatnonzero(positions > step.before.given[:, SAMPLES]).tolist()
    newest = ((step.after.samplers[source], int(positions[source])) for source in drew)
    return {
        sampler.source.name: window
        for sampler, position in newest
        if (window := open_window(sampler, position))
    }


def source_metrics(step: StepRange) -> dict[str, float]:
    cursor = step.after
    measures = cursor.given[:, MEASURE]
    shares = (measures / max(measures.sum(), 1)).tolist()
    targets = step.target_shares.tolist()
    metrics: dict[str, float] = {"total_tokens": cursor.tokens}
    for number, sampler in enumerate(cursor.samplers):
        own = {"share": shares[number], "target_share": targets[number]}
        own |= sampler.metrics(number, int(cursor.given[number, SAMPLES]), step.samples)
        metrics |= {f"{key}/{sampler.source.name}": value for key, value in own.items()}
    return metrics
