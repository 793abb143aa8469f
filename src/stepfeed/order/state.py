"""A cursor as plain JSON, and back again under the same recipe or an edited one."""

import logging
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

import numpy as np

from stepfeed._corrections import causes_since
from stepfeed._digest import digest
from stepfeed._seal import seal, unseal
from stepfeed.errors import StateError, suggest
from stepfeed.order.cursor import MEASURE, SAMPLES, Cursor
from stepfeed.order.describe import describe
from stepfeed.order.order import Order
from stepfeed.order.samplers import SAMPLERS, Sampler, changed_keys
from stepfeed.recipe.model import Recipe
from stepfeed.sampling.credits import Credits
from stepfeed.sources.source import OpenSource

_KIND = "stepfeed.feed"
_FORMAT = 1
# A position has no meaning once these change. The others may be edited between two steps.
_FIXED = ("seed", "shuffle", "max_length", "oversize")
_EDITABLE = ("steps", "tokens_per_step", "samples_per_step", "lr", "loss_per")
_ACCOUNTING = ("by", "rule", "alpha", "epsilon", "per")  # credits do not outlast an edit of these
_BLEND = (*_ACCOUNTING, "temperature")


def save(order: Order, cursor: Cursor) -> dict[str, Any]:
    sources = {name: dict(record) for name, record in cursor.removed.items()}
    accounts = zip(cursor.samplers, cursor.given.tolist(), cursor.credits.as_ints(), strict=True)
    for sampler, given, credit in accounts:
        record = _marks(sampler) | _edits(sampler) | {"given": given, "credit": credit}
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

    changes = _differences(then, now, (*now, *then))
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
        sampler, given[number, SAMPLES] = _restore(first, record, then, now)
        samplers.append(sampler)
        edits = _differences(record, _edits(first), ("weight", *SAMPLERS))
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


def _restore(
    first: Sampler, record: dict[str, Any], then: dict[str, Any], now: dict[str, Any]
) -> tuple[Sampler, int]:
    """Return a source's saved sampler and position, or refuse if those have lost their meaning."""
    source = first.source

    def refusal(reason: str) -> StateError:
        return StateError(
            f"source {source.name!r} cannot go on from this state: {reason}. Undo that, or start "
            f"the source again with load_state_dict(state, reset=[{source.name!r}])"
        )

    if record["rules"] != _rules(source):
        edits = _differences(then, now, _FIXED)
        raise refusal("; ".join(edits) or f"one of {', '.join(_FIXED)} changed while it was away")
    if edits := changed_keys(record, first):
        raise refusal("; ".join(edits))
    sampler, position = first.restore(record), record["given"][SAMPLES]
    marks, warnings = _marks(sampler), sampler.warnings(resumed=True)
    if record.get("bytes", marks.get("bytes")) != marks.get("bytes", record.get("bytes")):
        raise refusal("its files were edited")
    if record["data"] != marks["data"]:
        edits = _differences(then, now, ("tokenizer", "chat_template"))
        causes = causes_since(record.get("reading", 1), source.dataset.corrections)
        if causes and not edits:
            sampler, position = first.after_correction(record, position)
            warnings = [f"keeps its place in the epoch, but gives other samples, since {causes}"]
        else:
            other = "it has other data, or another field, sizes or tokenizer"
            raise refusal("; ".join(edits) or other)
    # From version 3 on, a correction may change labels or tokens, and leave every size as it was.
    elif causes := causes_since(max(record.get("reading", 1), 2), source.dataset.corrections):
        warnings = [*warnings, f"keeps its place, but gives other samples, since {causes}"]
    for warning in warnings:
        logging.getLogger("stepfeed").warning(f"stepfeed: source {source.name!r} {warning}")
    return sampler, position


def _marks(sampler: Sampler) -> dict[str, Any]:
    """Return what a source's data is known by. The last two are there only where they apply."""
    source, survey = sampler.source, sampler.epoch
    column = source.spec.sizes if isinstance(source.spec.sizes, str) else None
    data = digest(source.dataset.fingerprint, column, survey and (survey.pieces, survey.tokens))
    marks: dict[str, Any] = {"data": data[:16], "rules": _rules(source)}
    if source.dataset.corrections:
        marks["reading"] = max(each.version for each in source.dataset.corrections)
    if source.dataset.full_digest:
        marks["bytes"] = source.dataset.full_digest[:16]
    return marks


def _rules(source: OpenSource) -> str:
    return digest(*(getattr(source.recipe, key) for key in _FIXED))[:8]


def _edits(sampler: Sampler) -> dict[str, Any]:
    """Return a source's editable settings in short: enough to notice an edit."""
    weight = describe(sampler.source.spec.weight)
    if isinstance(weight, str):
        weight = f"schedule {digest(weight)[:6]}"
    return {"weight": weight, **sampler.settings()}


def _settings(recipe: Recipe) -> dict[str, Any]:
    settings = {key: getattr(recipe, key) for key in (*_FIXED, *_EDITABLE)}
    settings |= {key: getattr(recipe.blend, key) for key in _BLEND}
    described = {key: describe(value) for key, value in settings.items() if value is not None}
    if isinstance(recipe.tokenizer, str | PurePath):  # its name alone, since it may be moved
        described["tokenizer"] = PurePath(recipe.tokenizer).name
    if recipe.chat_template is not None:
        described["chat_template"] = recipe.chat_template.name
    return described


def _differences(then: dict[str, Any], now: dict[str, Any], keys: Iterable[str]) -> list[str]:
    return [
        f"{key} changed from {then.get(key)} to {now.get(key)}"
        for key in dict.fromkeys(keys)
        if then.get(key) != now.get(key)
    ]
