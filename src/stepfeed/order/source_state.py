"""What a state knows a source's data by, and whether the source can go on from that state."""

import logging
from typing import Any

from stepfeed._corrections import causes_since
from stepfeed._digest import digest
from stepfeed.errors import StateError
from stepfeed.order.cursor import SAMPLES
from stepfeed.order.describe import differences
from stepfeed.order.samplers import Sampler, changed_keys
from stepfeed.sources.source import OpenSource

# A position has no meaning once these change. The others may be edited between two steps.
FIXED = ("seed", "shuffle", "max_length", "oversize")


def restore(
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
        edits = differences(then, now, FIXED)
        raise refusal("; ".join(edits) or f"one of {', '.join(FIXED)} changed while it was away")
    if edits := changed_keys(record, first):
        raise refusal("; ".join(edits))
    sampler, position = first.restore(record), record["given"][SAMPLES]
    marks, warnings = marks_of(sampler), sampler.warnings(resumed=True)
    if record.get("bytes", marks.get("bytes")) != marks.get("bytes", record.get("bytes")):
        raise refusal("its files were edited")
    if record["data"] != marks["data"]:
        edits = differences(then, now, ("tokenizer", "chat_template"))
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


def marks_of(sampler: Sampler) -> dict[str, Any]:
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
    return digest(*(getattr(source.recipe, key) for key in FIXED))[:8]
