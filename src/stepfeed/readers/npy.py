"""The header of a NumPy file."""

import io
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np

from stepfeed.errors import DataError


class Header(NamedTuple):
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype[Any]
    begin: int  # of the values, in bytes


def parse_header(start: bytes, culprit: str) -> Header:
    npy: Any = np.lib.format
    try:
        version = npy.read_magic(stream := io.BytesIO(start))
        read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(stream)
    except (ValueError, SyntaxError, TypeError, TokenError) as error:
        raise DataError(f"{culprit} has a damaged header ({error!s:.80}): save it again") from None
    return Header(shape, is_fortran, dtype, stream.tell())
