"""The corpus of the feed benchmark: three sources of random tokens, in several formats."""

import mmap
import os
import struct
from pathlib import Path

import numpy as np

MEAN_LENGTHS = {"short": 50, "medium": 500, "long": 5000}
ROW = 16384  # tokens in a packed row; no sample is longer


def make_lengths(mean, tokens, row, rng):
    lengths = rng.lognormal(np.log(mean) - 0.6**2 / 2, 0.6, tokens // mean)
    return np.clip(lengths, 2, row).astype(np.int32)


def write_pair(prefix, lengths, rng):
    """Write Megatron's .bin and .idx. The peers map the same .bin."""
    places = 2 * (np.cumsum(lengths, dtype=np.int64) - lengths)
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, len(lengths), 0)
    Path(f"{prefix}.idx").write_bytes(header + lengths.tobytes() + places.tobytes())
    with Path(f"{prefix}.bin").open("wb") as file:
        for left in range(int(lengths.sum()), 0, -(2**24)):
            rng.integers(0, 50_000, min(left, 2**24), np.uint16).tofile(file)


class Corpus:
    """Tokens shared among the sources by `weights`, over `shards` pairs of files in all."""

    def __init__(self, folder, tokens, shards=3, weights=(1, 1, 1), row=ROW):
        self.folder, self.row, self.lengths = folder, row, {}
        self.weights = dict(zip(MEAN_LENGTHS, weights, strict=True))
        folder.mkdir()
        rng = np.random.default_rng(0)
        for (name, mean), numbers in zip(
            MEAN_LENGTHS.items(), np.array_split(range(shards), 3), strict=True
        ):
            own = tokens * self.weights[name] // sum(weights)
            parts = np.array_split(make_lengths(mean, own, row, rng), len(numbers))
            self.lengths[name] = {folder / f"{name}-{k:04}": part for k, part in enumerate(parts)}
            for prefix, lengths in self.lengths[name].items():
                write_pair(prefix, lengths, rng)

    def pairs(self):
        return {name: self.folder / f"{name}-*.idx" for name in MEAN_LENGTHS}

    def tables(self):
        import pyarrow as pa

        for name, shards in self.lengths.items():
            [(prefix, lengths)] = shards.items()
            edges = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
            column = pa.ListArray.from_arrays(edges, np.fromfile(f"{prefix}.bin", np.uint16))
            yield name, pa.table({"input_ids": column})

    def save_parquet(self):
        """Save each source as a Parquet file, and return the files."""
        import pyarrow.parquet as pq

        for name, table in self.tables():
            pq.write_table(table, self.folder / f"{name}.parquet")
        return {name: self.folder / f"{name}.parquet" for name in MEAN_LENGTHS}

    def save_datasets(self):
        """Save each source as a Hugging Face dataset, and return the folders."""
        import datasets

        datasets.disable_progress_bars()
        for name, table in self.tables():
            datasets.Dataset(table, fingerprint=name).save_to_disk(self.folder / name)
        return {name: self.folder / name for name in MEAN_LENGTHS}

    def warm(self):
        """Return mappings that hold every file in memory, as a machine may drop unmapped pages."""
        flags, mappings = mmap.MAP_SHARED | mmap.MAP_POPULATE, []
        for path in [*self.folder.glob("*.bin"), *self.folder.rglob("*.arrow")]:
            with path.open("rb") as file:
                mappings.append(mmap.mmap(file.fileno(), 0, flags, mmap.PROT_READ))
        return mappings

    def evict(self, *patterns):
        """Drop files from the page cache. Nothing may have them mapped."""
        for path in (path for pattern in patterns for path in self.folder.glob(pattern)):
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
