"""A recipe's groups and sources, by their full names, such as `web/crawl`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from stepfeed.errors import KeyedError

if TYPE_CHECKING:
    from stepfeed.recipe.model import Group, Recipe, Source


class Member(NamedTuple):
    """A group or a source, and its place."""

    name: str
    keys: tuple[str, ...]  # that lead to it in the recipe
    group: str | None  # that it is in
    spec: "Source | Group"

    @property
    def is_group(self) -> bool:
        return bool(_members_of(self.spec))


def members(recipe: "Recipe") -> list[Member]:
    """Return every group and source: siblings by name, and each group just before its own."""
    found: list[Member] = []
    own = sorted(recipe.sources.items(), reverse=True)
    stack = [Member(name, ("sources", name), None, spec) for name, spec in own]
    while stack:
        found.append(member := stack.pop())
        own = sorted(_members_of(member.spec).items(), reverse=True)
        stack += [
            Member(f"{member.name}/{name}", (*member.keys, "sources", name), member.name, spec)
            for name, spec in own
        ]
    return found


def leaves(recipe: "Recipe") -> dict[str, "Source"]:
    """Return every source, in the order that numbers them."""
    return {m.name: m.spec for m in members(recipe) if not m.is_group}  # type: ignore[misc]


def keys_of(recipe: "Recipe", name: str) -> tuple[str, ...]:
    """Return where a source or a group stands in the recipe, for an error."""
    keys: tuple[str, ...] = ()
    sources = recipe.sources
    while name not in sources:  # `check_names` leaves one way down
        group = next(g for g in sources if name.startswith(f"{g}/") and _members_of(sources[g]))
        keys, name = (*keys, "sources", group), name.removeprefix(f"{group}/")
        sources = _members_of(sources[group])
    return *keys, "sources", name


def _members_of(spec: "Source | Group") -> dict[str, "Source | Group"]:
    return getattr(spec, "sources", {})


def within(group: str, names: Iterable[str]) -> list[str]:
    """Return those of `names` that are in a group, at any depth."""
    return [name for name in names if name.startswith(f"{group}/")]


def check_names(recipe: "Recipe") -> None:
    """A name may hold a slash, unless that makes it look like a member of some group."""
    everyone = members(recipe)
    groups = {member.name for member in everyone if member.is_group}
    for member in everyone if groups else ():
        own_from = len(member.name) - len(member.keys[-1])
        for slash in (at for at in range(own_from, len(member.name)) if member.name[at] == "/"):
            if (group := member.name[:slash]) in groups:
                raise KeyedError(
                    member.keys,
                    f"clashes with the group {group!r}, whose members are named {group + '/...'!r}"
                    ": move it into that group, or rename one of them",
                )
