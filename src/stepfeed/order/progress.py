"""How far each source has come, as of one step."""

import numpy as np

from stepfeed.order.place import MEASURE, SAMPLES, Cut
from stepfeed.order.stretches import Epochs, WindowDraw
from stepfeed.order.windows import WindowView


def windows_of(step: Cut) -> dict[str, WindowView]:
    """Return the newest window of each windowed source that the step drew from."""
    positions = step.after.given[:, SAMPLES]
    drew = np.flatnonzero(positions > step.before.given[:, SAMPLES]).tolist()
    newest = ((step.after.stretches[source], int(positions[source])) for source in drew)
    return {
        stretch.source.name: WindowView.of(stretch, position)
        for stretch, position in newest
        if isinstance(stretch, WindowDraw)
    }


def source_metrics(step: Cut) -> dict[str, float]:
    place, windows = step.after, windows_of(step)
    measures = place.given[:, MEASURE]
    shares = (measures / max(measures.sum(), 1)).tolist()
    targets = step.target_shares.tolist()
    metrics: dict[str, float] = {"total_tokens": place.tokens}
    for number, stretch in enumerate(place.stretches):
        source = stretch.source
        own = {"share": shares[number], "target_share": targets[number]}
        pieces = None
        if isinstance(stretch, Epochs):
            pieces = stretch.pieces
            own["epochs"] = int(place.given[number, SAMPLES]) / len(pieces)
        elif window := windows.get(source.name):
            pieces, samples = stretch.pieces, step.samples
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
