"""A recipe's sources, by their full names."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stepfeed.recipe.model import Recipe, Source


def leaves(recipe: "Recipe") -> dict[str, "Source"]:
    """Return every source, in the order that numbers them."""
    return {name: recipe.sources[name] for name in sorted(recipe.sources)}


def keys_of(recipe: "Recipe", name: str) -> tuple[str, ...]:
    """Return where a source stands in the recipe, for an error."""
    return "sources", name
