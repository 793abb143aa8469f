"""Reading ahead, in the background.

Each worker is a thread. Compiled reading releases the GIL, so the thread does that itself. Where
samples pass through Python, it hands each micro-batch to a process of its own and waits.
"""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from stepfeed._samples import Samples
from stepfeed.batching.micro_batch import MicroBatch
from stepfeed.errors import WorkerError
from stepfeed.feed.process import ReadingProcess
from stepfeed.feed.reader import Reader

_SECONDS_TO_STOP = 5  # a thread that waits on a dead network cannot be interrupted

_Read = Callable[[Samples, Sequence[MicroBatch]], list[Any]]
# Not a `Future`, whose lock stays held if Ctrl-C comes at the wrong moment.
_Reply = SimpleQueue[list[Any] | BaseException]


class _Task(NamedTuple):
    samples: Samples
    micro_batches: Sequence[MicroBatch]
    reply: _Reply


_Tasks = SimpleQueue[_Task | None]  # None tells one thread to stop


class Workers:
    """Runs `reader.read` in the background. The caller bounds how much is under way."""

    def __init__(self, reader: Reader, count: int) -> None:
        self._owner = os.getpid()
        self._tasks: _Tasks = SimpleQueue()
        self._processes: list[ReadingProcess] = []
        threads: list[threading.Thread] = []
        # Also runs when this object is collected, and when the interpreter exits.
        self._stop = weakref.finalize(
            self, _stop, self._owner, self._tasks, threads, self._processes
        )
        try:
            for _ in range(count if reader.runs_python else 0):  # before any thread: they fork
                self._processes.append(ReadingProcess(reader))
            reads: list[_Read] = [process.read for process in self._processes]
            for read in reads or [reader.read] * count:
                thread = threading.Thread(
                    target=_work, args=(self._tasks, read), name="stepfeed-worker", daemon=True
                )
                thread.start()
                threads.append(thread)
        except BaseException:
            self.close()
            raise

    @property
    def are_inherited(self) -> bool:
        """Whether this is a forked copy, which has none of the threads."""
        return os.getpid() != self._owner

    def submit(
        self, samples: Samples, micro_batches: Sequence[MicroBatch]
    ) -> Callable[[], list[Any]]:
        """Start reading a step. Returns a function that waits for its data; call it once."""
        if not self._stop.alive:
            raise WorkerError("the workers are closed")
        # Processes share a step between them, so that even the first comes soon.
        parts = [[micro] for micro in micro_batches] if self._processes else [list(micro_batches)]
        tasks = [_Task(samples, part, SimpleQueue()) for part in parts]
        for task in tasks:
            self._tasks.put(task)
        return partial(_wait_for, tasks)

    def discard(self) -> None:
        """Drop all work that has not begun."""
        _cancel(self._tasks)

    def close(self) -> None:
        """Stop every thread and process, without waiting for their work."""
        self._stop()


def _wait_for(tasks: Sequence[_Task]) -> list[Any]:
    data = []
    for task in tasks:
        if isinstance(reply := task.reply.get(), BaseException):
            raise reply
        data += reply
    return data


def _work(tasks: _Tasks, read: _Read) -> None:
    while (task := tasks.get()) is not None:
        try:
            task.reply.put(read(task.samples, task.micro_batches))
        except BaseException as error:
            task.reply.put(error)
        del task  # or an idle worker would keep its last batch alive


def _cancel(tasks: _Tasks) -> None:
    with suppress(Empty):
        while (task := tasks.get_nowait()) is not None:
            task.reply.put(WorkerError("the workers were stopped before they read this step"))
        tasks.put(None)


def _stop(
    owner: int, tasks: _Tasks, threads: list[threading.Thread], processes: list[ReadingProcess]
) -> None:
    if os.getpid() != owner:  # a forked copy
        return
    _cancel(tasks)
    for _ in threads:
        tasks.put(None)
    for process in processes:
        process.kill()
    for thread in threads:
        if thread is not threading.current_thread():  # the collector runs on any thread
            thread.join(_SECONDS_TO_STOP)
    for process in processes:
        process.close()
