"""The folder that `Dataset.save_to_disk` writes.

It is mapped here, since the `datasets` library takes seconds to import, if it is there at all.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from stepfeed._digest import digest
from stepfeed._types import Ints
from stepfeed.errors import DataError, SettingError
from stepfeed.formats.tables import cached_if_large
from stepfeed.indexing.settings import IndexSettings
from stepfeed.readers.columnar import END_OF_STREAM
from stepfeed.storage.mapping import map_file
from stepfeed.storage.read_ahead import in_order

# Features whose stored form means nothing until the library decodes it.
_ENCODED_FEATURES = ("Audio", "Image", "Json", "Nifti", "Pdf", "Video")


@dataclass(frozen=True)
class Dataset:
    """What is needed of a Hugging Face dataset, loaded or saved."""

    table: pa.Table
    order: Ints | None  # the table's rows that are left after a shuffle, select or filter
    shown: list[str]  # the columns of a sample
    key: str  # changes with the data, but also when it is loaded in another way
    loaded: Any = None  # the library's own object
    files: list[pa.Buffer] = field(default_factory=list)  # those that were mapped here

    def __len__(self) -> int:
        return len(self.table if self.order is None else self.order)


def only_split(splits: list[str], source: str, example: str) -> str:
    if len(splits) != 1:
        raise SettingError(
            f"source {source!r} has the splits {splits}: give one of them, such as "
            + example.format(splits[0] if splits else "train")
        )
    return splits[0]


def map_dataset(folder: Path, settings: IndexSettings) -> Dataset:
    try:
        if (folder / "dataset_dict.json").exists():
            splits = _read_json(folder / "dataset_dict.json")["splits"]
            folder /= only_split(splits, settings.source, "the folder {!r} in it")
        return _map(folder, settings)
    except SettingError:
        raise
    except (OSError, ValueError, LookupError, TypeError, pa.ArrowException) as error:
        raise DataError(
            f"source {settings.source!r}: {folder} is not a whole saved dataset "
            f"({type(error).__name__}: {error!s:.200}): copy or save it again"
        ) from error


def _map(folder: Path, settings: IndexSettings) -> Dataset:
    state = _read_json(folder / "state.json")
    paths = [folder / entry["filename"] for entry in state["_data_files"]]
    files = [map_file(path) for path in paths]
    for path, file in zip(paths, files, strict=True):
        # A stream that is cut between two batches would be read without complaint.
        if file[-len(END_OF_STREAM) :].to_pybytes() != END_OF_STREAM:
            raise ValueError(f"{path.name} is cut short")
    parts = [pa.ipc.open_stream(file).read_all() for file in files]
    table = pa.concat_tables(parts) if parts else pa.table({})
    shown = None if state.get("_output_all_columns") else state.get("_format_columns")
    shown = table.select(shown or table.column_names).column_names
    versions = [(path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    key = digest(state["_fingerprint"], versions, shown)

    def validate() -> Ints:
        with in_order(files):
            table.validate(full=True)
        return np.ones(1, np.int64)

    cached_if_large(sum(map(len, files)), settings.cache, digest("valid", key), validate)
    features = json.dumps(_read_json(folder / "dataset_info.json").get("features"))
    is_encoded = any(f'"_type": "{feature}"' in features for feature in _ENCODED_FEATURES)
    loaded = _load(folder, settings.source) if is_encoded else None
    return Dataset(table, None, shown, key, loaded, files)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path.name}: {error}") from None


def _load(folder: Path, source: str) -> Any:
    try:
        from datasets import load_from_disk
    except ImportError:
        raise SettingError(
            f"source {source!r} has images, audio or other encoded columns: install the "
            "`datasets` package to decode them"
        ) from None
    return load_from_disk(str(folder))
