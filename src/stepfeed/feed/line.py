"""Python objects over a socket between two processes, with their arrays copied only once."""

import pickle
import socket
import struct
from typing import Any

import numpy as np

Packed = list[memoryview]


def pack(value: object) -> Packed:
    """Not the pickler of `multiprocessing`, which torch teaches to open a file for each tensor."""
    arrays: list[pickle.PickleBuffer] = []
    rest = pickle.dumps(value, 5, buffer_callback=arrays.append)
    return [memoryview(rest), *(array.raw() for array in arrays)]


def unpack(parts: Packed) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


def send(line: socket.socket, parts: Packed) -> None:
    line.sendall(struct.pack(f"{1 + len(parts)}q", len(parts), *map(len, parts)))
    for part in parts:
        line.sendall(part)


def receive(line: socket.socket) -> Packed:
    """Raises EOFError if the other end has closed."""
    [count] = _receive_bytes(line, 8).cast("q")
    return [_receive_bytes(line, size) for size in _receive_bytes(line, 8 * count).cast("q")]


def _receive_bytes(line: socket.socket, size: int) -> memoryview:
    whole, done = np.empty(size, np.uint8).data, 0
    while done < size:
        if not (received := line.recv_into(whole[done:])):
            raise EOFError
        done += received
    return whole
