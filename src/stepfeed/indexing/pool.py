"""Worker processes for indexing.

Those of `multiprocessing` will not do. Forking is unsafe in a trainer that has threads or CUDA,
spawning runs the user's script again, and either kind outlives a parent that is killed.
"""

import os
import pickle
import queue
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from stepfeed.errors import StepfeedError, WorkerError

_START = "import sys; sys.path[:] = sys.argv[1:]; import stepfeed.indexing.pool as p; p.serve()"
_ENVIRONMENT = {
    # One thread each, since there is a process for every core.
    "TOKENIZERS_PARALLELISM": "false",
    "RAYON_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # Or glibc gives each batch's memory back, only to fault it in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}


def usable_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # a container may see many more cores than it can use
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, -(-quota // period))
    return cores


class ProcessPool(ThreadPoolExecutor):
    """Each thread hands its calls to a process of its own. Shutting down ends them at once."""

    def __init__(self, workers: int) -> None:
        super().__init__(workers, "stepfeed-index")
        self._own = threading.local()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._starting = threading.Lock()
        self._stopped = False

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return super().submit(self._call, (function, args, kwargs))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        super().shutdown(wait=False, cancel_futures=True)
        with self._starting:
            self._stopped = True
        for process in self._processes:
            process.kill()
        super().shutdown()
        for process in self._processes:
            with suppress(OSError), process:  # closes its pipes, and waits for it
                pass

    def _call(self, call: Any) -> Any:
        process = getattr(self._own, "process", None) or self._start()
        try:
            pickle.dump(call, process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            result, error = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise WorkerError(
                f"an indexing process died with status {process.wait()}, perhaps for lack of "
                "memory: run again, and the work that was done will be kept"
            ) from None
        if error:
            raise error
        return result

    def _start(self) -> Any:
        with self._starting:
            if self._stopped:
                raise WorkerError("indexing was stopped")
            self._own.process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | _ENVIRONMENT,
                process_group=0,  # Ctrl-C is for the parent, which then ends its workers
            )
            self._processes.append(self._own.process)
        return self._own.process


def serve() -> None:
    """Answer the parent's calls, and stop the moment that it is gone."""
    calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not land among the answers

    def listen() -> None:
        try:
            while True:
                calls.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        function, args, kwargs = calls.get()
        try:
            answers.write(pickle.dumps((function(*args, **kwargs), None)))
        except Exception as error:
            if not isinstance(error, StepfeedError):
                error.add_note(traceback.format_exc())
            answers.write(pickle.dumps((None, error)))
        answers.flush()
