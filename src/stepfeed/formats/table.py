"""Every kind of data that a source can be, and how it is known. The first row that fits wins."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from stepfeed.storage.file import File
from stepfeed.storage.listing import exists

_DESCRIPTION_KEYS = (
    rb"(?m)^(__class__|splits|split_parts|sources|datasets|configs|data_files|train):"
)


@dataclass(frozen=True)
class Format:
    """One of `opener` and `reader` names a function, which is imported when it is needed."""

    name: str
    opener: str = ""  # (data, settings) -> Dataset. It gets the object, the folder or all the files
    reader: str = ""  # (file, settings) -> blocks of records, which are then indexed

    holds: Callable[[Any], bool] | None = None  # for a URL or a Python object
    markers: tuple[tuple[str, ...], ...] = ()  # for a folder that has all the files of one set
    magic: bytes = b""  # for a file whose first bytes match
    suffixes: tuple[str, ...] = ()  # or else by its name,
    confirm: Callable[[Sequence[File]], bool] | None = None  # if this agrees
    keys: tuple[str, ...] = ()  # those of `Source` that only some formats take

    def function(self) -> Any:
        return resolve_name(f"stepfeed.{self.opener or self.reader}")

    def has_magic(self, start: bytes) -> bool:
        return bool(self.magic and re.match(self.magic, start, re.DOTALL))


def _is_hugging_face(data: object) -> bool:
    library = sys.modules.get("datasets")  # if it is not loaded, nothing can be one of its objects
    kinds = (getattr(library, name, None) for name in ("Dataset", "DatasetDict"))
    return any(kind and isinstance(data, kind) for kind in kinds)


def _is_store(data: object) -> bool:
    members = ("__len__", "sizes", "read", "fingerprint")
    return all(hasattr(type(data), name) or hasattr(data, name) for name in members)


FORMATS = (
    Format(
        "bigtable",
        "formats.stores:open_table",
        holds=lambda data: isinstance(data, str) and data.startswith("bigtable://"),
    ),
    Format("episode log", "formats.stores:open_log", markers=(("episode-log.json",),)),
    Format(
        "energon",
        "formats.energon.store:open_prepared",
        holds=lambda data: isinstance(data, os.PathLike) and hasattr(data, "subflavors"),
        markers=((".nv-meta/split.yaml",), (".nv-meta/split.json",), (".nv-meta/.info.json",)),
        keys=("split",),
    ),
    Format("store", "formats.stores:open_store", holds=_is_store),
    Format(
        "hugging face",
        "formats.hugging_face.dataset:open_dataset",
        holds=_is_hugging_face,
        markers=(("state.json", "dataset_info.json"), ("dataset_dict.json",)),
        keys=("split",),
    ),
    Format(
        "megatron",
        "formats.megatron:open_pairs",
        suffixes=(".idx", ".bin"),
        confirm=lambda files: exists(files[0].url[: -len(".idx")] + ".idx"),
    ),
    Format(
        "raw tokens",
        "formats.raw_tokens:open_tokens",
        magic=rb"\x93NUMPY|\x88\xd8\x34\x01\x01\0\0\0|\xa1\xd9\x34\x01\x07\0\0\0",  # or llm.c's
        suffixes=(".bin", ".npy", ".ds"),
        keys=("dtype", "eos"),
    ),
    Format(
        "webdataset",
        "formats.webdataset.store:open_shards",
        magic=rb".{257}ustar(\0|  \0)",
        suffixes=(".tar", ".tgz"),
    ),
    Format(
        "description",
        "formats.stores:refuse_description",
        suffixes=(".yaml", ".yml"),
        confirm=lambda files: (
            len(files) == 1 and bool(re.search(_DESCRIPTION_KEYS, files[0].read(0, 1 << 20)))
        ),
    ),
    Format(
        "parquet",
        reader="readers.columnar:parquet_blocks",
        magic=rb"PAR1\x15",
        suffixes=(".parquet",),
    ),
    Format(
        "arrow",
        reader="readers.columnar:arrow_blocks",
        magic=rb"ARROW1\0\0|\xff\xff\xff\xff",
        suffixes=(".arrow", ".feather"),
    ),
    Format(
        "json",
        reader="readers.json:read_blocks",
        suffixes=(".json", ".jsonl", ".ndjson", ".jsonlines"),
    ),
    Format("csv", reader="readers.delimited:read_blocks", suffixes=(".csv",)),
    Format("tsv", reader="readers.delimited:read_blocks", suffixes=(".tsv", ".tab")),
    Format("text", reader="readers.text:read_blocks"),
    Format(
        "sequence",
        "formats.sequences:open_sequence",
        holds=lambda data: hasattr(data, "__getitem__"),
    ),
)
BY_NAME = {format.name: format for format in FORMATS}
RECORD_SUFFIXES = {suffix for format in FORMATS if format.reader for suffix in format.suffixes}
DATA_SUFFIXES = {".txt", *(s for f in FORMATS if f.name != "description" for s in f.suffixes)}
