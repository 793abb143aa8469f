"""The sources of a recipe must mean the same by an atom's type."""

import json
from collections.abc import Iterable

from stepfeed.errors import KeyedError
from stepfeed.stores.dataset import Dataset


def check_type_maps(datasets: Iterable[Dataset]) -> None:
    """Refuse maps that disagree. One may stop short of another."""
    maps = {each.name: each.type_map for each in datasets if each.type_map is not None}
    longest = max(maps, key=lambda name: len(maps[name]), default="")
    for name, own in maps.items():
        if own != maps[longest][: len(own) or None]:
            union = list(dict.fromkeys(each for names in maps.values() for each in names))
            fix = f"set `type_map: {json.dumps(union)}`, in the order that your model has"
            raise KeyedError(
                ("type_map",),
                f"is missing, and source {longest!r} has the types {list(maps[longest])} while "
                f"{name!r} has {list(own) or 'no type_map.raw'}: "
                + (fix if own else "add that file, or set this to the names of its numbers"),
            )
