"""Games as Minigo and KataGo write them. Every move says which game and move it is."""

import gzip
import io
import os
import struct
import time
import zipfile
import zlib
from itertools import islice

import numpy as np
from tfrecord.writer import TFRecordWriter

import stepfeed as sf

COMPRESS = {".tfrecord": bytes, ".tfrecord.zz": zlib.compress, ".tfrecord.gz": gzip.compress}
SUFFIXES = [*COMPRESS, ".npz"]


def framed(record):
    length = struct.pack("<Q", len(record))
    return length + TFRecordWriter.masked_crc(length) + record + TFRecordWriter.masked_crc(record)


def example(**features):
    return framed(TFRecordWriter.serialize_tf_example(features))


def board(game, move):
    return np.random.default_rng([game, move]).integers(0, 2, 9 * 17, dtype="uint8")


def minigo_move(game, move):
    return example(
        x=(board(game, move).tobytes(), "byte"),
        pi=(np.full(10, 0.1, "float32").tobytes(), "byte"),
        outcome=(1.0, "float"),
        game=(game, "int"),
        move=(move, "int"),
    )


def katago_file(**arrays):
    """Its members have no suffix."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, array in arrays.items():
            with archive.open(name, "w") as member:
                np.save(member, array)
    return content.getvalue()


def content(game, moves, suffix=".tfrecord.zz"):
    if suffix == ".npz":
        boards = [board(game, move) for move in range(moves)]
        return katago_file(x=boards, game=np.full(moves, game), move=np.arange(moves))
    return COMPRESS[suffix](b"".join(minigo_move(game, move) for move in range(moves)))


def save(path, data, age=10):
    """Write a file as if that had happened some seconds ago."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    os.utime(path, (time.time() - age,) * 2)
    return path


def moves_of(samples):
    """A collate that checks each board."""
    moves = [(int(sample["game"]), int(sample["move"])) for sample in samples]
    for sample, move in zip(samples, moves, strict=True):
        assert np.array_equal(sample["x"], board(*move))
    return moves


def moves_in(step):
    return [move for batch in step.batches if not batch.filler for move in batch.data]


def take(feed, steps=1):
    return sorted(move for step in islice(feed, steps) for move in moves_in(step))


def whole(*games, moves=3):
    return [(game, move) for game in sorted(games) for move in range(moves)]


def samples_of(data, **settings):
    recipe = sf.Recipe(
        sources={"s": sf.Source(data, **settings)}, samples_per_step=9, shuffle=False
    )
    return [sample for step in sf.Feed(recipe, collate=list) for sample in step.batches[0].data]
