"""A place as plain JSON, and back again under the same recipe or an edited one."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

from stepfeed._digest import digest
from stepfeed._seal import seal, unseal
from stepfeed.errors import StateError, suggest
from stepfeed.order.cursor import MEASURE, Cursor
from stepfeed.order.order import Order
from stepfeed.order.samplers import Epochs, Sampler, WindowDraw, first_sampler
from stepfeed.recipe.model import Recipe
from stepfeed.sampling.credits import Credits
from stepfeed.schedules._schedule import as_schedule
from stepfeed.sources.source import OpenSource

_KIND = "stepfeed.feed"
_FORMAT = 1
# These give a place its meaning. The rest of a recipe may be edited between two steps.
_FIXED = ("seed", "shuffle", "max_length", "oversize")
_EDITABLE = ("steps", "tokens_per_step", "samples_per_step", "lr", "loss_per")
_ACCOUNTING = ("by", "rule", "alpha", "epsilon", "per")  # credits do not outlast an edit of these
_BLEND = (*_ACCOUNTING, "temperature")
_WINDOW = ("episodes", "stride", "samples", "start", "min_episodes", "count", "latest")


def save(order: Order, cursor: Cursor) -> dict[str, Any]:
    sources = {name: dict(record) for name, record in cursor.removed.items()}
    accounts = zip(cursor.samplers, cursor.given.tolist(), cursor.credits.as_ints(), strict=True)
    for sampler, given, credit in accounts:
        record = _marks(sampler) | _edits(sampler.source) | {"given": given, "credit": credit}
        if isinstance(sampler, Epochs):
            record["extent"] = sampler.extent
        else:
            bounds = sampler.index, sampler.begin, sampler.fresh, sampler.end
            record["at"] = [*bounds, sampler.first, sampler.stop, int(sampler.is_last)]
        sources[sampler.source.name] = record
    body = {
        "step": cursor.step,
        "tokens": cursor.tokens,
        "draws": cursor.credits.draws,
        "scale": cursor.scale,
        "recipe": _settings(order.recipe),
        "sources": dict(sorted(sources.items())),
    }
    return seal(_KIND, _FORMAT, body)


def load(order: Order, state: object, reset: Iterable[str]) -> tuple[Cursor, list[str]]:
    """Return the place that a state stands for, and what has been edited since it was saved."""
    saved = unseal(_KIND, _FORMAT, state)
    records, then, now = saved["sources"], saved["recipe"], _settings(order.recipe)
    reset = {reset} if isinstance(reset, str) else set(reset or ())
    known = sorted({*order.names, *records})
    for name in reset.difference(known):
        raise StateError(f"reset names no source with {name!r}: {suggest(name, known)}")

    if then["seed"] != now["seed"] and not reset and records.keys().isdisjoint(order.names):
        raise StateError(
            f"the state is of another run, with seed {then['seed']} and none of this recipe's "
            "sources: load this run's own, or name its sources in `reset`"
        )

    changes = _differences(then, now, (*now, *then))
    samplers, given, credits = [], np.zeros_like(order.start.given), []
    for number, source in enumerate(order.sources):
        record = records.pop(source.name, None)
        credits.append(record["credit"] if record else 0)
        if record is None or source.name in reset:
            samplers.append(first_sampler(source))
            changes.append(f"source {source.name!r} {'starts again' if record else 'is new'}")
            continue
        samplers.append(_sampler(source, record, then, now))
        given[number] = record["given"]
        edits = _differences(record, _edits(source), ("weight", "epochs", "window"))
        changes += [f"source {source.name!r}: {edit}" for edit in edits]
    removed = {name: record for name, record in records.items() if name not in reset}
    changes += [f"source {name!r} is gone, and keeps its place" for name in removed]

    scale = saved["scale"]
    if _differences(then, now, _ACCOUNTING):
        credits = [0] * len(credits)
        for record in removed.values():
            record["credit"] = 0
    if then["by"] != now["by"]:
        scale, given[:, MEASURE] = order.start.scale, 0
        for record in removed.values():
            record["given"][MEASURE] = 0
    accounts = Credits.of(credits, saved["draws"])
    cursor = Cursor(
        saved["step"], saved["tokens"], given, accounts, tuple(samplers), scale, removed
    )
    return cursor, changes


def _sampler(
    source: OpenSource, record: dict[str, Any], then: dict[str, Any], now: dict[str, Any]
) -> Sampler:
    """Return where a source was, or refuse if that place has lost its meaning."""

    def refusal(reason: str) -> StateError:
        return StateError(
            f"source {source.name!r} cannot go on from this state: {reason}. Undo that, or start "
            f"the source again with load_state_dict(state, reset=[{source.name!r}])"
        )

    if record["rules"] != _rules(source):
        edits = _differences(then, now, _FIXED)
        raise refusal("; ".join(edits) or f"one of {', '.join(_FIXED)} changed while it was away")
    if ("at" in record) != (source.spec.window is not None):
        raise refusal("its window was " + ("removed" if "at" in record else "added"))
    sampler: Sampler
    if source.spec.window is None:
        sampler = Epochs(source, min(record["extent"], source.extent))
    else:
        index, begin, fresh, end, first, stop, was_last = record["at"]
        is_last = bool(was_last)
        if record.get("window") != _edits(source)["window"]:
            is_last = index + 1 >= (source.spec.window.count or np.inf)
        sampler = WindowDraw(source, index, begin, fresh, end, first, stop, is_last)
    if record["data"] != _marks(sampler)["data"]:
        edits = _differences(then, now, ("tokenizer",))
        raise refusal("; ".join(edits) or "it has other data, or another field, sizes or tokenizer")
    if isinstance(sampler, Epochs) and sampler.extent < source.extent:
        logging.getLogger("stepfeed").warning(
            f"stepfeed: source {source.name!r} has grown to {source.extent:,} episodes, and goes "
            f"on over its first {sampler.extent:,}; reset it or give it a window to use the rest"
        )
    return sampler


def _marks(sampler: Sampler) -> dict[str, Any]:
    source = sampler.source
    survey = sampler.pieces.survey if isinstance(sampler, Epochs) else None
    column = source.spec.sizes if isinstance(source.spec.sizes, str) else None
    data = digest(source.fingerprint, column, survey and (survey.pieces, survey.tokens))
    return {"data": data[:16], "rules": _rules(source)}


def _rules(source: OpenSource) -> str:
    return digest(*(getattr(source.recipe, key) for key in _FIXED))[:8]


def _edits(source: OpenSource) -> dict[str, Any]:
    """What may be edited of a source, in short: enough to tell that it was."""
    spec, weight = source.spec, _describe(source.spec.weight)
    edits = {"weight": f"schedule {digest(weight)[:6]}" if isinstance(weight, str) else weight}
    if spec.epochs is not None:
        edits["epochs"] = _describe(spec.epochs)
    if spec.window is not None:
        edits["window"] = digest(*(_describe(getattr(spec.window, key)) for key in _WINDOW))[:6]
    return edits


def _settings(recipe: Recipe) -> dict[str, Any]:
    settings = {key: getattr(recipe, key) for key in (*_FIXED, *_EDITABLE)}
    settings |= {key: getattr(recipe.blend, key) for key in _BLEND}
    described = {key: _describe(value) for key, value in settings.items() if value is not None}
    if isinstance(recipe.tokenizer, str | PurePath):  # its name alone, since it may be moved
        described["tokenizer"] = PurePath(recipe.tokenizer).name
    return described


def _describe(value: Any) -> Any:
    """Return a setting as a JSON number or a short text, the same in every process."""
    if isinstance(value, Mapping):
        pairs = sorted(f"{key}: {_describe(each)}" for key, each in value.items())
        value = "{" + ", ".join(pairs) + "}"
    elif callable(value):
        value = repr(as_schedule(value))
    if isinstance(value, str):
        return value if len(value) <= 120 else f"{value[:100]}... {digest(value)[:8]}"
    if isinstance(value, float) and (value.is_integer() or value == np.inf):
        return int(value) if value < 2**53 else str(value)
    return value


def _differences(then: dict[str, Any], now: dict[str, Any], keys: Iterable[str]) -> list[str]:
    return [
        f"{key} changed from {then.get(key)} to {now.get(key)}"
        for key in dict.fromkeys(keys)
        if then.get(key) != now.get(key)
    ]
