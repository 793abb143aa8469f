"""The one door for every kind of `Source.data`."""

import os
from collections.abc import Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import numpy as np

from stepfeed.errors import DataError, SettingError
from stepfeed.formats.paths import find_files, looks_like_path, suffix_of
from stepfeed.indexing.settings import IndexSettings
from stepfeed.stores.protocol import Store

_STRINGS_TO_LOOK_AT = 16
_STORE_MEMBERS = ("__len__", "sizes", "read", "fingerprint")
_SAVED_DATASETS = (("state.json", "dataset_info.json"), ("dataset_dict.json",))


def open_store(data: Any, settings: IndexSettings, executor: Executor | None = None) -> Store:
    """Return the store of `data`, indexing it first if it needs that."""
    if isinstance(data, str) and data.startswith("bigtable://"):
        from stepfeed.stores.bigtable import open_bigtable

        return open_bigtable(data)
    if isinstance(data, str | os.PathLike):
        return _open_paths([data], settings, executor)
    if isinstance(data, Store):
        return data
    if not hasattr(data, "__getitem__"):
        missing = " and ".join(f"`{name}`" for name in _STORE_MEMBERS if not hasattr(data, name))
        raise SettingError(
            f"source {settings.source!r}: a {type(data).__name__} is not a Store, as it lacks "
            f"{missing}: add that, or `__getitem__` to make it a sequence"
        )
    if _is_list_of_paths(data):
        return _open_paths(list(data), settings, executor)
    from stepfeed.formats.datasets import is_dataset, open_dataset
    from stepfeed.formats.sequences import open_sequence

    return (open_dataset if is_dataset(data) else open_sequence)(data, settings, executor)


def _is_list_of_paths(data: Any) -> bool:
    """A list of strings may also be the texts themselves."""
    is_array = isinstance(data, np.ndarray) and data.ndim == 1  # as np.array_split gives
    first = list(data[:_STRINGS_TO_LOOK_AT]) if is_array or isinstance(data, list | tuple) else []
    if not (first and all(isinstance(item, str | os.PathLike) for item in first)):
        return False
    paths = [item for item in first if looks_like_path(item)]
    return len(paths) == len(first) or any(map(os.path.isfile, paths))


def _open_paths(names: Sequence[Any], settings: IndexSettings, executor: Executor | None) -> Store:
    if "" in names:  # as an unset variable leaves it
        raise DataError(f"source {settings.source!r} has an empty path: name a file or a folder")
    for folder in filter(os.path.isdir, (Path(name).expanduser() for name in names)):
        if (store := _open_folder(folder, settings, executor)) is not None:
            if len(names) > 1:
                raise DataError(
                    f"source {settings.source!r}: {str(folder)!r} cannot be joined with other "
                    "data: give it a source of its own"
                )
            return store
    paths = find_files(names, settings)
    if paths[0].suffix in (".idx", ".bin"):
        from stepfeed.formats.megatron import is_megatron, open_megatron

        if is_megatron(paths[0]):
            return open_megatron(paths, settings)
    if suffix_of(paths[0]) in (".tar", ".tgz") or _is_tar(paths[0]):
        from stepfeed.formats.webdataset import open_webdataset

        return open_webdataset(paths, settings, executor)
    from stepfeed.indexing.files import open_files

    return open_files(paths, settings, executor)


def _open_folder(folder: Path, settings: IndexSettings, executor: Executor | None) -> Store | None:
    """Open a folder that is one thing, and not just a place with files in it."""
    from stepfeed.stores.episode_log import EpisodeLog, is_episode_log

    if is_episode_log(folder):
        return EpisodeLog(folder)
    if any(all((folder / name).exists() for name in marks) for marks in _SAVED_DATASETS):
        from stepfeed.formats.datasets import open_dataset

        return open_dataset(folder, settings, executor)
    return None


def _is_tar(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(263)[257:] in (b"ustar\0", b"ustar ") and b"\0" in file.read(249)
    except OSError:  # whoever reads it next will say so
        return False
