"""The names that an extra size may have, in a recipe, a layout or a plan."""

from stepfeed.errors import SettingError

_TAKEN = ("samples", "tokens", "targets", "total", "count")  # a loss's means go by these


def check_extra_name(name: object) -> str:
    if not isinstance(name, str) or not name or name in _TAKEN:
        raise SettingError(
            f"{name!r} cannot name an extra size: use a word such as 'patches', "
            f"and none of {', '.join(_TAKEN)}"
        )
    return name
