"""A process that reads and collates micro-batches, and the trainer's handle on it."""

import gc
import multiprocessing
import os
import pickle
import random
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

import numpy as np

from stepfeed._samples import Samples
from stepfeed.batching.micro_batch import MicroBatch
from stepfeed.errors import SettingError, StepfeedError, WorkerError, failure
from stepfeed.feed.ipc import Packed, pack, receive, send, unpack
from stepfeed.feed.loader import list_names, sample_seeds
from stepfeed.feed.reader import Reader

# A fork shares the dataset's memory and pickles nothing, but is only safe on Linux.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"
_SECONDS_BETWEEN_CHECKS = 0.25
_NAME = "stepfeed-worker"


def _disown_workers() -> None:
    """Or `multiprocessing` would kill the parent's workers when a forked child exits."""
    children: set[Any] = getattr(multiprocessing.process, "_children", set())
    children -= {child for child in children if child.name == _NAME}


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_workers)


class ReadingProcess:
    def __init__(self, reader: Reader) -> None:
        if multiprocessing.current_process().daemon:
            raise SettingError(
                "workers cannot be started from a daemonic process, such as a DataLoader's "
                "worker: iterate over the feed in the trainer's own process, or set workers=0"
            )
        context: Any = multiprocessing.get_context(START_METHOD)
        self._reader = reader
        self._death: WorkerError | None = None
        self._loading = context.RawArray("q", [-1, -1])  # a source and row, left behind by a crash
        self._connection, far_end = socket.socketpair()
        for end in (self._connection, far_end):
            end.settimeout(None)  # whatever default the program has set
        self._process = context.Process(
            target=_serve,
            args=(reader, far_end, self._loading, os.getpid()),
            name=_NAME,
            daemon=True,
        )
        with far_end:
            try:
                self._process.start()
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                raise SettingError(
                    f"on this system workers need data and a collate that can be pickled ({error}):"
                    " define them at the top of a module, or set workers=0"
                ) from error

    def read(self, samples: Samples, micro_batches: Sequence[MicroBatch]) -> list[Any]:
        return [self._read(samples[micro.members], micro) for micro in micro_batches]

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self._process.join()
        self._connection.close()

    def _read(self, names: Samples, micro: MicroBatch) -> Any:
        if self._death is not None:
            raise self._death
        request = pack((names, micro, self._reader.growing_examples(names)))
        try:
            send(self._connection, request)
            # The connection alone would stay open if the worker had forked.
            while not wait([self._connection], _SECONDS_BETWEEN_CHECKS):
                if not self._process.is_alive():
                    raise EOFError
            reply = receive(self._connection)
        except (EOFError, OSError):
            self._death = self._explain_death(names)
            raise self._death from None
        try:
            data, error, cause = unpack(reply)
        except Exception as problem:
            raise failure(f"receiving the data of {list_names(names)}", problem) from problem
        if error is not None:
            raise error from cause
        return data

    def _explain_death(self, names: Samples) -> WorkerError:
        self._process.join(1)
        code, (source, row) = self._process.exitcode, self._loading
        how, fix = f"exited with code {code}", "run with workers=0 to see why"
        if code is not None and code < 0:
            known = {each.value: each.name for each in signal.Signals}
            how = f"was killed by {known.get(-code, f'signal {-code}')}"
        if how.endswith("SIGKILL"):
            fix = "if it ran out of memory, use fewer workers"
        if source < 0:
            return WorkerError(f"a worker {how} while preparing {list_names(names)}: {fix}")
        name = self._reader.describe(source, row)
        return WorkerError(f"a worker {how} while reading {name}: {fix}")


def _serve(reader: Reader, connection: socket.socket, loading: Any, trainer: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the trainer, which then stops us
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the trainer's handler may save a checkpoint
    threading.Thread(target=_exit_with, args=(trainer,), daemon=True).start()
    gc.freeze()  # or the collector would touch, and so copy, every object of the trainer
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # its thread pool does not survive a fork

    def watch(source: int, row: int) -> None:
        loading[0], loading[1] = source, row

    with suppress(EOFError, ConnectionError):
        while True:
            names, micro, ready = unpack(receive(connection))
            _seed_global_generators(sample_seeds(names[:1], reader.seed)[0])
            try:
                data = reader.collate(reader.examples(names, ready, watch), names, micro)
                reply = pack((data, None, None))
            except Exception as error:
                watch(-1, -1)
                reply = _pack_error(error, names)
            send(connection, reply)


def _pack_error(error: Exception, names: Samples) -> Packed:
    where = "In the worker:\n" + "".join(traceback.format_exception(error.__cause__ or error))
    cause = error.__cause__
    if not isinstance(error, StepfeedError):
        error, cause = failure(f"handing over the data of {list_names(names)}", error), error
    error.add_note(where.rstrip())
    with suppress(Exception):  # not every exception survives pickling
        unpack(reply := pack((None, error, cause)))
        return reply
    plain = WorkerError(str(error))
    plain.add_note(where.rstrip())
    return pack((None, plain, None))


def _seed_global_generators(seed: int) -> None:
    """Without this, every forked worker would draw the same augmentations."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def _exit_with(trainer: int) -> None:
    """End this process once the trainer is gone, even if that was killed and we are stuck."""
    while os.getppid() == trainer:
        time.sleep(_SECONDS_BETWEEN_CHECKS)
    os._exit(1)
