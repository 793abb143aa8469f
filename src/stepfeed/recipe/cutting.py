"""The keys that a source takes from the recipe unless it has its own, and their checks."""

from typing import TYPE_CHECKING, Any

from stepfeed.errors import KeyedError

if TYPE_CHECKING:
    from stepfeed.recipe.model import Recipe, Source


def setting(recipe: "Recipe", source: "Source", key: str) -> Any:
    """Return a source's own value for a key of the recipe, or else the recipe's."""
    own = getattr(source, key, None)
    return getattr(recipe, key) if own is None else own


def check_cutting(recipe: "Recipe") -> None:
    if recipe.oversize != "error" and recipe.max_length is None:
        raise KeyedError(("oversize",), f"{recipe.oversize} needs a max_length: give one")
    if recipe.oversize == "split" and recipe.max_length == 1:
        raise KeyedError(("max_length",), "must be at least 2 to split, as pieces overlap by 1")
