"""From a step to its samples, and from a sample to its steps."""

import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from stepfeed.batching.layout import Layout
from stepfeed.collate.tokens import ids_of, is_token_sample
from stepfeed.errors import SettingError, suggest
from stepfeed.feed.maker import lay_out, reader_of
from stepfeed.indexing.tokenizer import load_tokenizer
from stepfeed.order.order import Order
from stepfeed.order.outlook import learning_rate, rate_at
from stepfeed.order.place import Cut, Place
from stepfeed.order.windows import NotReadyError
from stepfeed.report.replay import replay_bar


def describe_step(
    order: Order, place: Place, index: int, layout: Layout | None, dp_size: int
) -> dict[str, Any]:
    """Return step `index` of the run that goes on from `place`, as plain JSON."""
    cut = _find_step(order, place, index)
    decode = _Decoder(order)
    examples = reader_of(order, None).examples(cut.samples)
    samples = [
        sample._asdict()
        | {"size": sample.stop - sample.start, "origin": order.sources[source].origin(sample.row)}
        | {"text": decode(example)}
        for sample, source, example in zip(cut.samples, cut.samples.sources, examples, strict=True)
    ]
    for rank, micro_batches in enumerate(lay_out(order, cut, layout, dp_size) if layout else ()):
        for slot, micro in enumerate(micro_batches):
            for position in micro.indices:
                samples[position] |= {"rank": rank, "slot": slot}
    return {
        "step": index,
        "lr": rate_at(learning_rate(order, place), index, cut.before.tokens),
        "tokens": cut.after.tokens - cut.before.tokens,
        "samples": samples,
    }


def find_row(order: Order, place: Place, name: str, row: int, stop: int) -> dict[str, Any]:
    """Return every sighting of a row in the steps from `place` to `stop`, as plain JSON."""
    if name not in order.names:
        raise SettingError(f"no source is named {name!r}: {suggest(name, order.names)}")
    number = order.names.index(name)
    source = order.sources[number]
    if (
        source.pieces is not None
        and isinstance(rows := source.pieces.rows, range)
        and row not in rows
    ):
        raise SettingError(
            f"source {name!r} has rows {rows.start:,} to {rows.stop - 1:,}, not {row:,}"
        )
    sightings, reached = [], place.step
    try:
        for cut in _replay(order, place, stop):
            reached = cut.after.step
            for at in np.flatnonzero((cut.samples.rows == row) & (cut.samples.sources == number)):
                step = cut.before.step + int(cut.ends.searchsorted(at, side="right"))
                _, _, start, end, epoch = cut.samples[int(at)]
                sightings.append({"step": step, "start": start, "stop": end, "epoch": epoch})
    except NotReadyError:
        pass  # the windows that are there have been searched
    return {"source": name, "row": row, "searched": [place.step, reached], "seen": sightings}


def _find_step(order: Order, place: Place, index: int) -> Cut:
    if index < place.step:
        raise SettingError(
            f"the state stands before step {place.step:,}, and cannot go back to {index:,}: "
            "give an earlier state, or none"
        )
    steps = order.recipe.steps
    with _without_waiting(index):
        for cut in _replay(order, place, index) if steps is None or index < steps else ():
            place = cut.after
        found = order.after(place) if place.step == index else None
    if found is None:
        raise SettingError(f"there is no step {index:,}: the last is {(steps or place.step) - 1:,}")
    return found


def _replay(order: Order, place: Place, stop: int) -> Iterator[Cut]:
    with replay_bar(place.step, stop) as advance:
        for cut in order.replay(place, stop):
            advance(len(cut.ends))
            yield cut


@contextmanager
def _without_waiting(index: int) -> Iterator[None]:
    try:
        yield
    except NotReadyError:
        raise SettingError(
            f"step {index:,} needs a window that is not there yet: ask once the run has reached it"
        ) from None


class _Decoder:
    """Turns a sample into text: by the tokenizer, or else as a summary."""

    def __init__(self, order: Order) -> None:
        spec, cache = order.recipe.tokenizer, order.sources[0].settings.cache
        self._tokenizer = None if spec is None else load_tokenizer(spec, cache)

    def __call__(self, sample: Any) -> str:
        if is_token_sample(sample):
            ids = np.asarray(ids_of(sample)).tolist()
            return (
                " ".join(map(str, ids)) if self._tokenizer is None else self._tokenizer.decode(ids)
            )
        if isinstance(sample, Mapping):
            return ", ".join(f"{key}={_summary(value)}" for key, value in sample.items())
        return _summary(sample)


def _summary(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        return f"{value.dtype}{list(value.shape)}" if value.size > 4 else str(value.tolist())
    return value if isinstance(value, str) else reprlib.repr(value)
