"""A counter-based generator. Its output is part of the order's format, and never changes."""

import hashlib
import json
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Words = TypeVar("Words", np.uint64, NDArray[np.uint64])


def derive_key(*parts: int | str) -> int:
    """Return a 64-bit key for a purpose, such as ("shuffle", seed, source name)."""
    digest = hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def random_word(key: np.uint64, counter: Words) -> Words:
    """Return word number `counter` of the SplitMix64 sequence that starts at `key`.

    Runs on arrays of counters, and on single counters inside kernels.
    """
    word = key + (counter + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))
