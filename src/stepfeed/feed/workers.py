"""Reading ahead, in the background.

Each worker is a thread. Compiled reading releases the GIL, so the thread does that itself. Where
samples pass through Python, it hands each micro-batch to a process of its own and waits.
"""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from stepfeed._samples import Samples
from stepfeed.batching.micro_batch import MicroBatch
from stepfeed.errors import WorkerError
from stepfeed.feed.process import ReadingProcess
from stepfeed.feed.reader import Reader

_SECONDS_TO_STOP = 5  # a thread that waits on a dead network cannot be interrupted

_Read = Callable[[Samples, Sequence[MicroBatch]], list[Any]]


class _Task(NamedTuple):
    samples: Samples
    micro_batches: Sequence[MicroBatch]
    future: Future[list[Any]]


_Tasks = SimpleQueue[_Task | None]  # None tells one thread to stop


class Pending:
    """The data of one step, on its way."""

    def __init__(self, futures: Sequence[Future[list[Any]]]) -> None:
        self._futures = futures

    def result(self) -> list[Any]:
        """Wait, and return what `Reader.read` would, or raise what it would."""
        return [data for future in self._futures for data in future.result()]


class Workers:
    """Runs `reader.read` in the background. The caller bounds how much is under way."""

    def __init__(self, reader: Reader, count: int) -> None:
        self._tasks: _Tasks = SimpleQueue()
        self._processes: list[ReadingProcess] = []
        threads: list[threading.Thread] = []
        # Also runs when this object is collected, and when the interpreter exits.
        self._stop = weakref.finalize(
            self, _stop, os.getpid(), self._tasks, threads, self._processes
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

    def submit(self, samples: Samples, micro_batches: Sequence[MicroBatch]) -> Pending:
        if not self._stop.alive:
            raise WorkerError("the workers are closed")
        # Processes share a step between them, so that even the first comes soon.
        parts = [[micro] for micro in micro_batches] if self._processes else [list(micro_batches)]
        tasks = [_Task(samples, part, Future()) for part in parts]
        for task in tasks:
            self._tasks.put(task)
        return Pending([task.future for task in tasks])

    def discard(self) -> None:
        """Drop all work that has not begun."""
        _cancel(self._tasks)

    def close(self) -> None:
        """Stop every thread and process, without waiting for their work."""
        self._stop()


def _work(tasks: _Tasks, read: _Read) -> None:
    while (task := tasks.get()) is not None:
        if task.future.set_running_or_notify_cancel():
            try:
                task.future.set_result(read(task.samples, task.micro_batches))
            except BaseException as error:
                task.future.set_exception(error)
        del task  # or an idle worker would keep its last batch alive


def _cancel(tasks: _Tasks) -> None:
    with suppress(Empty):
        while (task := tasks.get_nowait()) is not None:
            task.future.cancel()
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
