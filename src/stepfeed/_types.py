"""Short names for the arrays that every layer passes around."""

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]

IGNORED = -100  # the label of a token that has no loss
