"""The envelope of a saved state: its kind, its format number and a checksum."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

from stepfeed.errors import StateError


def seal(kind: str, format: int, body: dict[str, Any]) -> dict[str, Any]:
    state = {"kind": kind, "format": format, **body}
    return state | {"checksum": _checksum(state)}


def unseal(kind: str, format: int, state: object, unsealed: tuple[str, ...] = ()) -> dict[str, Any]:
    """Return a copy of a state, or say why it cannot be trusted. It may have `unsealed` keys."""
    fix = "pass what state_dict() returned"
    if not isinstance(state, Mapping):
        raise StateError(f"the state is a {type(state).__name__}, not a dict: {fix}")
    if not state:
        raise StateError(f"the state is empty: {fix}")
    if state.get("kind") != kind:
        raise StateError(f"this is not a {kind} state (its keys begin {list(state)[:5]}): {fix}")
    found = state.get("format")
    if isinstance(found, int) and found > format:
        raise StateError(
            f"the state has format {found}, newer than this release's {format}: upgrade stepfeed"
        )
    body = {key: value for key, value in state.items() if key not in ("checksum", *unsealed)}
    try:
        intact = _checksum(body) == state.get("checksum")
    except (TypeError, ValueError):
        intact = False
    if not intact:
        raise StateError(
            "the state is damaged: its checksum does not match. Load an earlier one, and store "
            "states with a tool that keeps large integers whole"
        )
    copy: dict[str, Any] = json.loads(json.dumps(body))
    return copy


def _checksum(body: dict[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(body, sort_keys=True).encode()):08x}"
