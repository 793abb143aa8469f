"""The weights that turn samples' summed losses into the step's true mean."""

import numpy as np

from stepfeed._types import Floats, Ints
from stepfeed.errors import SettingError, suggest


def loss_weights(targets: Ints, loss_per: str) -> Floats:
    """Return one weight a sample. Samples without targets take no part in the mean.

    >>> loss_weights(np.array([1, 3]), "token")
    array([0.25, 0.25])
    >>> loss_weights(np.array([1, 4, 0]), "sample")
    array([0.5  , 0.125, 0.   ])
    """
    if loss_per == "token":
        total = int(targets.sum())
        return np.full(len(targets), 1 / total if total else 0.0)
    if loss_per == "sample":
        shares = targets * float(np.count_nonzero(targets))
        weights = np.zeros(len(targets))
        np.divide(1, shares, out=weights, where=targets > 0)
        return weights
    raise SettingError(f"loss_per cannot be {loss_per!r}: {suggest(loss_per, ['token', 'sample'])}")
