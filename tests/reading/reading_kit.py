"""Small makers of data, shared by the reading tests."""

import io
import struct
import tarfile
from pathlib import Path

import numpy as np

import stepfeed as sf
from stepfeed.sources.source import open_sources

STORED = Path(__file__).parents[1] / "stored"
MEGATRON_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}


def source_of(data, executor=None, tokenizer=None, **keys):
    recipe = sf.Recipe(
        sources={"s": sf.Source(data, **keys)}, tokenizer=tokenizer, samples_per_step=1
    )
    return open_sources(recipe, executor)[0]


def store_of(data, **keys):
    return source_of(data, **keys).dataset


def read_all(store):
    return list(store.read(np.arange(len(store))))


def tokens_of(store):
    return [list(sample["input_ids"]) for sample in read_all(store)]


def one_step(data, layout=None, *, feed=(), **recipe):
    """Return the step that holds all of `data`, unshuffled."""
    recipe = sf.Recipe(sources={"s": data}, tokens_per_step=10**6, shuffle=False, **recipe)
    [step] = sf.Feed(recipe, layout or sf.Layout(64), **dict(feed))
    return step


def plain(data):
    """Turn arrays into lists, so that `==` compares whole batches."""
    if isinstance(data, dict):
        return {key: plain(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [plain(value) for value in data]
    return data.tolist() if hasattr(data, "tolist") else data


def data_of(step):
    return [plain(batch.data) for batch in step.batches]


def write_megatron(prefix, rows, dtype="uint16"):
    lengths = np.array([len(row) for row in rows], "<i4")
    places = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    edges = np.arange(len(rows) + 1, dtype="<i8")
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, MEGATRON_CODES[dtype], len(rows), len(edges))
    index = Path(f"{prefix}.idx")
    index.write_bytes(header + lengths.tobytes() + places.tobytes() + edges.tobytes())
    np.array([token for row in rows for token in row], dtype).tofile(f"{prefix}.bin")
    return index


def write_tar(path, files, mode="w", **options):
    """`files` are pairs of a name and its bytes, or ready-made entries."""
    with tarfile.open(path, mode, **options) as archive:
        for file in files:
            if isinstance(file, tarfile.TarInfo):
                archive.addfile(file)
            else:
                entry = tarfile.TarInfo(file[0])
                entry.size = len(file[1])
                archive.addfile(entry, io.BytesIO(file[1]))
    return path
