"""One number for each row: from an array, a column, or a function of a sample."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepfeed._digest import digest
from stepfeed._types import Ints
from stepfeed.errors import DataError, SettingError, StepfeedError
from stepfeed.indexing.cache import cached_array
from stepfeed.readers.fields import MISSING, find_field, lacks, parse_json
from stepfeed.sources.function_digest import function_digest
from stepfeed.stores.dataset import Dataset
from stepfeed.stores.protocol import Column

How = NDArray[Any] | str | Callable[[Any], Any]

_ROWS_A_READ = 64  # few, since a sample may be a video
_MOST_CHECKED_AT_ONCE = 2**22  # longer columns are checked as they are used, to start at once
_MOST_REMEMBERED = 2**20


def numbers_of(dataset: Dataset, how: How, cache: Path, *, whole: bool = False) -> Column:
    """Return a finite number of at least 0 for each row; if `whole`, as integers.

    Samples are read once. The result is kept on disk if nothing but the data can change it.
    """
    getter = _Getter(dataset, how, whole)
    if (column := _given_column(dataset, how)) is not None:
        if dataset.grows or len(dataset) > _MOST_CHECKED_AT_ONCE:
            return _Checked(column, getter)
        return _Checked(column, getter)[np.arange(len(dataset))]
    if dataset.grows:
        return _Remembered(getter)
    key = None
    if dataset.is_cacheable and (name := how if isinstance(how, str) else function_digest(how)):
        data = type(dataset.store).__name__, dataset.fingerprint, dataset.version, len(dataset)
        key = digest("numbers", data, name, whole)
    return cached_array(cache, key, lambda: [getter.evaluate(np.arange(len(dataset)))])


def _given_column(dataset: Dataset, how: How) -> Column | None:
    if isinstance(how, str):
        return dataset.column(how)
    if callable(how):
        return None
    values = np.asarray(how)
    if values.shape != (len(dataset),):
        raise SettingError(
            f"source {dataset.name!r} has {len(dataset):,} samples, but {values.size:,} sizes: "
            "give one for each"
        )
    if not dataset.is_finished():
        raise SettingError(
            f"source {dataset.name!r} grows, so an array cannot hold its sizes: give a column's "
            "name or a function"
        )
    return values


class _Getter:
    """Takes the number from a sample, and says what is wrong with one that cannot be used."""

    def __init__(self, dataset: Dataset, how: How, whole: bool) -> None:
        self._dataset = dataset
        self._how = how
        self._whole = whole

    def evaluate(self, rows: Ints) -> NDArray[Any]:
        values = np.empty(len(rows))
        for first in range(0, len(rows), _ROWS_A_READ):
            part = rows[first : first + _ROWS_A_READ]
            samples = self._dataset.read(part)
            values[first : first + len(part)] = list(map(self._number, part.tolist(), samples))
        return self.checked(rows, values)

    def checked(self, rows: Ints, values: NDArray[Any]) -> NDArray[Any]:
        if values.dtype.kind not in "biuf" or values.ndim != 1:
            raise self._refusal(int(rows[0]), values[0])
        usable = (values >= 0) & (values < (2**62 if self._whole else math.inf))
        if self._whole and values.dtype.kind == "f":
            usable &= values == np.floor(values)
        if not usable.all():
            position = int(usable.argmin())
            raise self._refusal(int(rows[position]), values[position].item())
        is_float = values.dtype.kind == "f" and not self._whole
        return values.astype(np.float64 if is_float else np.int64, copy=False)

    def _number(self, row: int, sample: Any) -> float:
        try:
            value = self._how(sample) if callable(self._how) else self._field(row, sample)
        except StepfeedError:
            raise
        except Exception as error:
            raise DataError(
                f"{self._dataset.describe(row)}: {self._name()} failed with "
                f"{type(error).__name__}: {error}"
            ) from error
        if getattr(value, "shape", None) in ((), (1,)):  # an array or a tensor of one number
            value = value.item()
        if not isinstance(value, Real) or not abs(value) < 1e308:  # type: ignore[operator]
            raise self._refusal(row, value)
        return float(value)

    def _field(self, row: int, sample: Any) -> Any:
        name = str(self._how)
        if (value := find_field(sample, name)) is not MISSING and not isinstance(value, bytes):
            return value
        fields = sample if isinstance(sample, Mapping) else _attributes(sample)
        fields = {key: parse_json(part) for key, part in fields.items()}  # as in a tar's .json
        value = find_field(fields, name)
        if value is MISSING and isinstance(fields.get(file := name.partition(".")[0]), bytes):
            raise DataError(
                f"{self._dataset.describe(row)}: its {file!r} is not valid JSON: correct it"
            )
        if value is MISSING:
            raise DataError(f"{self._dataset.describe(row)}: {lacks(repr(name), fields)}")
        return value

    def _refusal(self, row: int, value: Any) -> DataError:
        wanted = "a whole number" if self._whole else "a finite number"
        return DataError(
            f"{self._dataset.describe(row)}: {self._name()} gives {value!r:.60}: it must be "
            f"{wanted} of at least 0"
        )

    def _name(self) -> str:
        if callable(self._how):
            return f"the function {getattr(self._how, '__name__', type(self._how).__name__)}"
        return f"the field {self._how!r}" if isinstance(self._how, str) else "`sizes`"


def _attributes(sample: Any) -> Mapping[str, Any]:
    """Return the fields of a named tuple or a plain object, such as a dataclass."""
    return sample._asdict() if hasattr(sample, "_asdict") else getattr(sample, "__dict__", {})


class _Checked:
    def __init__(self, column: Column, getter: _Getter) -> None:
        self._column = column
        self._getter = getter

    def __getitem__(self, rows: Ints, /) -> NDArray[Any]:
        if not len(rows):
            return np.empty(0, np.int64)
        return self._getter.checked(rows, np.asarray(self._column[rows]))


class _Remembered:
    """Measures the rows of a growing store when they are first asked for."""

    def __init__(self, getter: _Getter) -> None:
        self._getter = getter
        self._known: dict[int, float] = {}

    def __getitem__(self, rows: Ints, /) -> NDArray[Any]:
        if len(self._known) > _MOST_REMEMBERED:  # a window has long left most of them behind
            self._known = {}
        known, wanted = self._known, rows.tolist()
        if new := sorted(set(wanted).difference(known)):
            known.update(zip(new, self._getter.evaluate(np.array(new)).tolist(), strict=True))
        return self._getter.checked(rows, np.array([known[row] for row in wanted]))
