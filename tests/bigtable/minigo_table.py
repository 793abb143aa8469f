"""Minigo's side of a table, with no code of the store's: its writers, and its rollback."""

import os
import struct
import time
import warnings

import numpy as np
from google.auth.credentials import AnonymousCredentials
from google.cloud.bigtable import data

LONG_AGO = 1_540_000_000


def field(number, body):
    """Return a length-delimited protobuf field of under 16 KiB."""
    size = [len(body)] if len(body) < 128 else [len(body) & 127 | 128, len(body) >> 7]
    return bytes([number << 3 | 2, *size]) + body


def example(**features):
    """Return a tf.Example, by the wire format, of bytes and of lists of floats or small ints."""
    entries = b""
    for name, value in features.items():
        if isinstance(value, bytes):
            feature = field(1, field(1, value))
        elif isinstance(value[0], float):
            feature = field(2, field(1, struct.pack(f"<{len(value)}f", *value)))
        else:
            feature = field(3, field(1, bytes(value)))
        entries += field(1, field(1, name.encode()) + field(2, feature))
    return field(1, entries)


def move_example(game, move):
    policy = np.array([game, move], "<f4")
    return example(outcome=[1.0], pi=policy.tobytes(), x=bytes([1, 0, 1]))


def moves_in(samples):
    return [tuple(sample["pi"].astype(int).tolist()) for sample in samples]


def all_rows(store, first, stop):
    rows = store.episode_rows(first, stop)
    return rows[np.arange(len(rows))]


class MinigoTable:
    def __init__(self, url):
        assert os.environ["BIGTABLE_EMULATOR_HOST"].startswith("127.0.0.1:")
        project, instance, name = url.partition("?")[0].split("/")[2:]
        with warnings.catch_warnings(action="ignore"):
            self.client = data.BigtableDataClient(
                project=project, credentials=AnonymousCredentials()
            )
        self.table = self.client.get_table(instance, name)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.client.close()

    def put(self, cells, at=None):
        """Write (key, family, column, value) cells, at a time in seconds."""
        micros = int((at or time.time()) * 1000) * 1000
        self.restore((*cell, micros) for cell in cells)

    def set_counter(self, value, at=None):
        self.table.mutate_row(
            b"table_state", data.DeleteRangeFromColumn("metadata", b"game_counter")
        )
        self.put([(b"table_state", "metadata", b"game_counter", struct.pack(">q", value))], at)

    def write(self, games, *, at=None, without=(), counted=True):
        """Write games, given as {number: moves}, less the moves in `without`."""
        cells = []
        for game, moves in games.items():
            for move in set(range(moves)) - set(without):
                key = f"g_{game:010d}_m_{move:03d}".encode()
                cells.append((key, "tfexample", b"example", move_example(game, move)))
                cells.append((key, "metadata", b"move", str(move).encode()))
            for key in (f"g_{game:010d}_m_000", f"ct_{game:010d}_{moves}") if counted else ():
                cells.append((key.encode(), "metadata", b"move_count", str(moves).encode()))
        self.put(cells, at)

    def play(self, games, *, at=LONG_AGO, **options):
        self.set_counter(max(games), at)
        self.write(games, at=at, **options)

    def roll_back(self, game, counter):
        """As Minigo does, this spares the game whose number is the counter's."""
        for prefix in ("g", "ct"):
            span = data.RowRange(f"{prefix}_{game:010d}_", f"{prefix}_{counter:010d}_")
            self.delete(row.row_key for row in self.table.read_rows(data.ReadRowsQuery(None, span)))
        self.set_counter(game)

    def delete(self, keys):
        self.table.bulk_mutate_rows(
            [data.RowMutationEntry(k, data.DeleteAllFromRow()) for k in keys]
        )

    def dump(self):
        newest = data.row_filters.CellsColumnLimitFilter(1)
        return [
            (row.row_key, cell.family, cell.qualifier, cell.value, cell.timestamp_micros)
            for row in self.table.read_rows(data.ReadRowsQuery(row_filter=newest))
            for cell in row.cells
        ]

    def restore(self, cells):
        entries = [data.RowMutationEntry(key, data.SetCell(*cell)) for key, *cell in cells]
        self.table.bulk_mutate_rows(entries)
