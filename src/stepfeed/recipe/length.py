"""A run's length, in steps or in tokens, as the recipe's schedules need it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from stepfeed.errors import KeyedError
from stepfeed.recipe.step_sizes import sizes_in
from stepfeed.recipe.tree import members
from stepfeed.recipe.values import Scheduled, check_block, is_on_tokens

if TYPE_CHECKING:
    from stepfeed.recipe.model import Recipe

_SPAN_THE_RUN = ("cosine", "linear", "wsd")
_COUNT_STEPS = ("unit", "steps", "warmup_steps")


def has_length(recipe: "Recipe") -> bool:
    """Return whether the recipe ends the run, and not the data."""
    return recipe.steps is not None or recipe.tokens is not None


def length_for(recipe: "Recipe", schedule: Scheduled | None) -> int | None:
    """Return the run's length in the unit of a schedule, if the recipe gives that."""
    return recipe.tokens if is_on_tokens(schedule) else recipe.steps


def steering_schedule(recipe: "Recipe", value: Scheduled) -> Scheduled:
    """Return a weight or a step size as the run follows it.

    Under `tokens` these decide how many steps there are. So a curve that spans the run, and
    counts no steps of its own, goes by tokens.
    """
    if recipe.tokens is None or not isinstance(value, Mapping):
        return value
    counts_steps = any(value.get(key) is not None for key in _COUNT_STEPS)
    spans_the_run = value.get("type") in _SPAN_THE_RUN and not counts_steps
    return {**value, "unit": "tokens"} if spans_the_run else value


def check_length(recipe: "Recipe") -> None:
    """Build each schedule that is written out, now that the run's length is known."""
    if recipe.steps is not None and recipe.tokens is not None:
        raise KeyedError(("tokens",), "give it or steps, not both")
    given = {(*member.keys, "weight"): member.spec.weight for member in members(recipe)}
    for place, holder in ((), recipe), *((member.keys, member.spec) for member in members(recipe)):
        given |= {(*place, key): size for key, size in sizes_in(holder).items()}
    blocks = {keys: steering_schedule(recipe, value) for keys, value in given.items()}
    # Otherwise the feed finds the length, by replaying sizes.
    if recipe.lr is not None and (recipe.steps or length_for(recipe, recipe.lr)):
        blocks["lr",] = recipe.lr
    for keys, block in blocks.items():
        check_block(keys, block, recipe.steps, recipe.tokens)
