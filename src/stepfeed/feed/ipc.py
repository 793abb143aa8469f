"""Python objects over a socket between two processes, with their arrays copied only once."""

import io
import pickle
import socket
import struct
import sys
from typing import Any

import numpy as np

Packed = list[memoryview]


class _Pickler(pickle.Pickler):
    """Not that of `multiprocessing`, which torch teaches to open a file for each tensor."""

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        is_dense = torch and type(value) is torch.Tensor and value.layout == torch.strided
        if is_dense and value.untyped_storage().nbytes() > value.nbytes:
            return value.clone().__reduce_ex__(5)  # or a row would bring its whole dataset along
        return NotImplemented


def pack(value: object) -> Packed:
    arrays: list[pickle.PickleBuffer] = []
    rest = io.BytesIO()
    _Pickler(rest, 5, buffer_callback=arrays.append).dump(value)
    # Not `getbuffer`: Python 3.12 and 3.13 fail when they collect a cycle that holds its view.
    return [memoryview(rest.getvalue()), *(array.raw() for array in arrays)]


def unpack(parts: Packed) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


def send(connection: socket.socket, parts: Packed) -> None:
    connection.sendall(struct.pack(f"{1 + len(parts)}q", len(parts), *map(len, parts)))
    for part in parts:
        connection.sendall(part)


def receive(connection: socket.socket) -> Packed:
    """Raises EOFError if the other end has closed."""
    [count] = _receive_bytes(connection, 8).cast("q")
    return [
        _receive_bytes(connection, size) for size in _receive_bytes(connection, 8 * count).cast("q")
    ]


def _receive_bytes(connection: socket.socket, size: int) -> memoryview:
    whole, done = np.empty(size, np.uint8).data, 0
    while done < size:
        if not (received := connection.recv_into(whole[done:])):
            raise EOFError
        done += received
    return whole
