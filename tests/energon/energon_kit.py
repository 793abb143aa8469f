"""Writes folders and metadatasets in Energon's layout, without Energon."""

import io
import json
import tarfile

import numpy as np
from ruamel.yaml import YAML

import stepfeed as sf

FIELD_MAP = {"image": "png,jpg", "caption": "txt", "words": "json[words]", "meta": "json"}


def write_yaml(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    YAML(typ="safe", pure=True).dump(content, path)
    return path


def files_of(key, number):
    return {
        "png" if number % 4 == 0 else "jpg": key.encode() * (1 + 40 * (number % 3)),
        "json": json.dumps({"words": 1 + number % 5, "tags": ["all", key]}).encode(),
        "txt": f"about {key}".encode(),
    }


def write_shard(path, samples, with_index=True):
    path.parent.mkdir(parents=True, exist_ok=True)
    places = []
    with tarfile.open(path, "w") as shard:
        for number, (key, files) in enumerate(samples.items()):
            places.append(shard.offset)
            for extension, content in files.items():
                entry = tarfile.TarInfo(f"{key}.{extension}")
                entry.size, entry.mtime = len(content), 1 + number % 2 / 2  # some need PAX headers
                shard.addfile(entry, io.BytesIO(content))
        places.append(shard.offset)
    if with_index:
        np.array(places, "<u8").tofile(f"{path}.idx")


def samples_named(prefix, numbers):
    return {f"{prefix}{n:02}": files_of(f"{prefix}{n:02}", n) for n in numbers}


def prepared(folder, exclude=(), **description):
    """Three shards of ten samples to train on, and one to validate. Keys go `NAME00` and on."""
    for shard in range(4):
        samples = samples_named(folder.name, range(10 * shard, 10 * shard + 10))
        write_shard(folder / f"parts/{shard:02}.tar", samples)
    parts = {"train": ["parts/{00..02}.tar"], "val": ["parts/03.tar"], "test": []}
    write_yaml(folder / ".nv-meta/split.yaml", {"split_parts": parts, "exclude": list(exclude)})
    write_yaml(folder / ".nv-meta/dataset.yaml", description or {"field_map": FIELD_MAP})
    return folder


def metadataset(path, **splits):
    header = {"__module__": "megatron.energon", "__class__": "MetadatasetV2"}
    return write_yaml(path, header | {"splits": splits})


def recipe_of(data, **keys):
    return sf.Recipe(sources={"s": data}, **{"samples_per_step": 10, "shuffle": False} | keys)


def samples_of(recipe, **options):
    with sf.Feed(recipe, collate=list, **options) as feed:
        return [sample for step in feed for batch in step.batches for sample in batch.data]


def keys_of(data, **keys):
    return sorted(sample["__key__"] for sample in samples_of(recipe_of(data, **keys)))


def named(prefix, numbers):
    return [f"{prefix}{number:02}" for number in numbers]
