"""The recipe of one pass over a run's held-out rows."""

from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from stepfeed.recipe.model import Recipe

AnyRecipe = TypeVar("AnyRecipe", bound="Recipe")


def held_out(recipe: AnyRecipe) -> AnyRecipe:
    return recipe.replace(part="held_out", steps=None, lr=None)
