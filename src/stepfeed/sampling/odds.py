"""The sampled rule's draw, in basic IEEE arithmetic so that every machine draws alike."""

import math

from stepfeed._jit import inlined, kernel_helper
from stepfeed._types import Floats, Ints

_LN2 = 0.6931471805599453


@inlined
def draw_source(
    weights: Ints,
    credits: Floats,
    first: int,
    stop: int,
    alpha: float,
    epsilon: float,
    uniform: float,
    odds: Floats,
) -> int:
    """Draw one of [first, stop), with odds of weight * (epsilon + max(credit, 0)) ^ alpha.

    It goes by weight if those are all 0. `epsilon` is in the credits' units, `uniform` is in
    [0, 1), and `odds` is scratch space.
    """
    largest = 0.0
    for source in range(first, stop):
        if weights[source] > 0:
            largest = max(largest, epsilon + max(credits[source], 0.0))
    total = 0.0
    for source in range(first, stop):
        if weights[source] > 0:
            # Taken relative to the largest, no power overflows.
            need = (epsilon + max(credits[source], 0.0)) / largest if largest > 0 else 1.0
            total += weights[source] * power(need, alpha)
        odds[source] = total
    drawn = uniform * total
    source = first
    while odds[source] <= drawn and odds[source] < total:
        source += 1
    return source


@kernel_helper
def power(base: float, exponent: float) -> float:
    """Return base ^ exponent, for a base in [0, 1] and an exponent of at least 0.

    >>> round(power(0.25, 0.5), 15), power(0.0, 0.0), power(0.5, 1e300)
    (0.5, 1.0, 0.0)
    """
    if exponent == 0 or base == 1:
        return 1.0
    if exponent == 1 or base == 0:
        return base
    mantissa, twos = math.frexp(base)
    if mantissa < 0.75:
        mantissa, twos = 2 * mantissa, twos - 1
    ratio = (mantissa - 1) / (mantissa + 1)
    series = 0.0
    for term in range(23, 0, -2):  # ln(mantissa) = 2 * atanh(ratio)
        series = series * ratio * ratio + 1 / term
    log2 = exponent * (twos + 2 * ratio * series / _LN2)
    if log2 < -1000:
        return 0.0
    whole = math.floor(log2 + 0.5)
    rest = (log2 - whole) * _LN2
    series = 1.0
    for term in range(14, 0, -1):  # exp(rest)
        series = 1 + series * rest * (1 / term)
    return math.ldexp(series, whole)
