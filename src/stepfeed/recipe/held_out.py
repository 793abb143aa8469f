"""The recipe of one pass over a run's held-out rows."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from stepfeed.errors import KeyedError
from stepfeed.recipe.cutting import setting
from stepfeed.recipe.step_sizes import sizes_in
from stepfeed.recipe.tree import leaves
from stepfeed.schedules._blocks import from_dict
from stepfeed.schedules._schedule import as_schedule

if TYPE_CHECKING:
    from stepfeed.recipe.model import Recipe

AnyRecipe = TypeVar("AnyRecipe", bound="Recipe")

_OF_THE_RUN = ("steps", "tokens", "skip_steps", "lr")


def held_out(recipe: AnyRecipe) -> AnyRecipe:
    from stepfeed.sources.source import has_held_out

    changes: dict[str, Any] = {k: None for k in _OF_THE_RUN if k in recipe.model_fields_set}
    changes |= {key: _largest(size, recipe) for key, size in sizes_in(recipe).items()}
    changes |= {"part": "held_out", "blend": recipe.blend.replace(temperature=None)}
    asking = {name for name, each in leaves(recipe).items() if setting(recipe, each, "holdout")}
    if not asking:
        raise KeyedError(("holdout",), "is not set, so nothing is held out: set it, as to 0.001")
    held = recipe.replace(sources=dict(_one_pass(recipe, recipe.sources, asking)), **changes)
    if not (having := {name for name in asking if has_held_out(held, name)}):
        raise KeyedError(("holdout",), "is so small that nothing is held out: raise it")
    return held.replace(sources=dict(_one_pass(recipe, held.sources, having)))


def _one_pass(
    recipe: "Recipe", members: Mapping[str, Any], wanted: set[str], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Yield the members that lead to the `wanted` sources, each to be drawn once to its end."""
    for name, member in members.items():
        if not hasattr(member, "sources"):
            if prefix + name in wanted:
                own = {key: _largest(size, recipe) for key, size in sizes_in(member).items()}
                yield name, member.replace(weight=None, epochs=None, window=None, **own)
        elif inner := dict(_one_pass(recipe, member.sources, wanted, f"{prefix}{name}/")):
            yield name, member.replace(sources=inner, weight=None, temperature=None)


def _largest(size: Any, recipe: "Recipe") -> int:
    """Return the most that a step's size reaches: its schedule was the training run's."""
    if isinstance(size, int):
        return size
    length = recipe.steps or getattr(recipe, "tokens", None)
    schedule = from_dict(size, length) if isinstance(size, Mapping) else as_schedule(size)
    last = recipe.steps - 1 if recipe.steps and schedule.unit == "steps" else None
    places = np.add.outer([0, last or 0, *(schedule.turns or ())], [-1, 0, 1]).clip(0, last)
    return max(round(float(schedule(places).max())), 1)
