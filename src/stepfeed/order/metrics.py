"""How far each source has come, as of one step."""

import numpy as np

from stepfeed.order.cursor import MEASURE, SAMPLES, StepRange
from stepfeed.order.samplers import Epochs, WindowDraw
from stepfeed.order.windows import WindowView


def windows_of(step: StepRange) -> dict[str, WindowView]:
    """Return the newest window of each windowed source that the step drew from."""
    positions = step.after.given[:, SAMPLES]
    drew = np.flatnonzero(positions > step.before.given[:, SAMPLES]).tolist()
    newest = ((step.after.samplers[source], int(positions[source])) for source in drew)
    return {
        sampler.source.name: WindowView.of(sampler, position)
        for sampler, position in newest
        if isinstance(sampler, WindowDraw)
    }


def source_metrics(step: StepRange) -> dict[str, float]:
    cursor, windows = step.after, windows_of(step)
    measures = cursor.given[:, MEASURE]
    shares = (measures / max(measures.sum(), 1)).tolist()
    targets = step.target_shares.tolist()
    metrics: dict[str, float] = {"total_tokens": cursor.tokens}
    for number, sampler in enumerate(cursor.samplers):
        source = sampler.source
        own = {"share": shares[number], "target_share": targets[number]}
        pieces = None
        if isinstance(sampler, Epochs):
            pieces = sampler.pieces
            own["epochs"] = int(cursor.given[number, SAMPLES]) / len(pieces)
        elif window := windows.get(source.name):
            pieces, samples = sampler.pieces, step.samples
            in_it = (samples.sources == number) & (samples.epochs == window.index)
            episodes = source.episodes_of(samples.rows[in_it])
            own |= {
                "window": window.index,
                "window_start": window.start,
                "window_stop": window.stop,
                "age": window.stop - 1 - float(episodes.mean()),
                "reuse": window.reuse,
            }
        own |= source.losses(pieces)
        metrics |= {f"{key}/{source.name}": value for key, value in own.items()}
    return metrics
