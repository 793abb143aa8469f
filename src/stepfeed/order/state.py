"""A cursor as plain JSON, and back again under the same recipe or an edited one."""

from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

import numpy as np

from stepfeed._digest import digest
from stepfeed._seal import seal, unseal
from stepfeed.errors import StateError, suggest
from stepfeed.order.cursor import MEASURE, SAMPLES, Cursor
from stepfeed.order.describe import describe, differences
from stepfeed.order.order import Order
from stepfeed.order.samplers import SAMPLERS, Sampler
from stepfeed.order.source_state import FIXED, marks_of, restore
from stepfeed.recipe.model import Recipe
from stepfeed.sampling.credits import Credits

_KIND = "stepfeed.feed"
_FORMAT = 1
_EDITABLE = ("steps", "tokens_per_step", "samples_per_step", "lr", "loss_per")
_ACCOUNTING = ("by", "rule", "alpha", "epsilon", "per")  # credits do not outlast an edit of these
_BLEND = (*_ACCOUNTING, "temperature")


def save(order: Order, cursor: Cursor) -> dict[str, Any]:
    sources = {name: dict(record) for name, record in cursor.removed.items()}
    accounts = zip(cursor.samplers, cursor.given.tolist(), cursor.credits.as_ints(), strict=True)
    for sampler, given, credit in accounts:
        record = marks_of(sampler) | _edits(sampler) | {"given": given, "credit": credit}
        sources[sampler.source.name] = record | {sampler.state_key: sampler.save()}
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
    """Return the cursor that a state stands for, and what has been edited since it was saved."""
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

    changes = differences(then, now, (*now, *then))
    samplers, given, credits = [], np.zeros_like(order.start.given), []
    for number, first in enumerate(order.start.samplers):
        source = first.source
        record = records.pop(source.name, None)
        credits.append(record["credit"] if record else 0)
        if record is None or source.name in reset:
            samplers.append(first)
            changes.append(f"source {source.name!r} {'starts again' if record else 'is new'}")
            continue
        given[number] = record["given"]
        sampler, given[number, SAMPLES] = restore(first, record, then, now)
        samplers.append(sampler)
        edits = differences(record, _edits(first), ("weight", *SAMPLERS))
        changes += [f"source {source.name!r}: {edit}" for edit in edits]
    removed = {name: record for name, record in records.items() if name not in reset}
    changes += [f"source {name!r} is gone, and keeps its place" for name in removed]

    scale = saved["scale"]
    if differences(then, now, _ACCOUNTING):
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


def _edits(sampler: Sampler) -> dict[str, Any]:
    """Return a source's editable settings in short: enough to notice an edit."""
    weight = describe(sampler.source.spec.weight)
    if isinstance(weight, str):
        weight = f"schedule {digest(weight)[:6]}"
    return {"weight": weight, **sampler.settings()}


def _settings(recipe: Recipe) -> dict[str, Any]:
    settings = {key: getattr(recipe, key) for key in (*FIXED, *_EDITABLE)}
    settings |= {key: getattr(recipe.blend, key) for key in _BLEND}
    described = {key: describe(value) for key, value in settings.items() if value is not None}
    if isinstance(recipe.tokenizer, str | PurePath):  # its name alone, since it may be moved
        described["tokenizer"] = PurePath(recipe.tokenizer).name
    if recipe.chat_template is not None:
        described["chat_template"] = recipe.chat_template.name
    return described
