"""Every error that stepfeed raises. Each message names the culprit and the fix."""

import difflib
from collections.abc import Iterable


class StepfeedError(Exception):
    """The base of every error that stepfeed raises."""


class SettingError(StepfeedError, ValueError):
    """An argument or a recipe key cannot work."""


class DataError(StepfeedError, ValueError):
    """A file, record or sample cannot be used."""


class StateError(StepfeedError, ValueError):
    """A saved state is damaged, or does not belong to this recipe."""


class StoreError(StepfeedError, OSError):
    """A disk or a service failed, or no longer holds what was asked for."""


class WaitTimeoutError(StepfeedError, TimeoutError):
    """The episodes that a window needs did not come in time."""


class WorkerError(StepfeedError, RuntimeError):
    """Reading or collating a sample failed, or a background worker died."""


def suggest(word: object, choices: Iterable[str]) -> str:
    """Return the advice for a name that is not one of `choices`.

    >>> suggest("wieght", ["data", "weight"])
    "did you mean 'weight'?"
    >>> suggest("zzz", ["data", "weight"])
    'choose from data, weight'
    """
    choices = list(choices)
    nearest = difflib.get_close_matches(str(word).lower(), choices, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(choices)}"
