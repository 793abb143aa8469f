"""Data that is a store already, or that only names other data."""

from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from stepfeed._settings import ReadSettings
from stepfeed.errors import DataError
from stepfeed.storage.file import File
from stepfeed.stores.dataset import Dataset
from stepfeed.stores.protocol import Store


def open_store(store: Store, settings: ReadSettings) -> Dataset:
    return Dataset.of(store, settings.source)


def open_log(folder: Path, settings: ReadSettings) -> Dataset:
    from stepfeed.stores.episode_log import EpisodeLog

    return open_store(EpisodeLog(folder), settings)


def open_table(url: str, settings: ReadSettings) -> Dataset:
    from stepfeed.stores.bigtable import open_bigtable

    return open_store(open_bigtable(url), settings)


def refuse_description(files: Sequence[File], settings: ReadSettings) -> NoReturn:
    raise DataError(
        f"source {settings.source!r}: {files[0]} describes a dataset, as a recipe does, and holds "
        "no samples: give the data that it names as sources, or an Energon metadataset with "
        "`splits` by its own path. To train on its own text, set `format: text`"
    )
