"""Google's Bigtable emulator, on loopback, for tests and trials."""

import atexit
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Self

from stepfeed.errors import StoreError

HOST_VARIABLE = "BIGTABLE_EMULATOR_HOST"
_PROGRAM = "cbtemulator"


class Emulator:
    """Starts an emulator, and points this process and its children at it until `stop()`."""

    def __init__(self, port: int = 0) -> None:
        command = [str(find_emulator()), "-host", "127.0.0.1", "-port", str(port)]
        self.process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        )
        greeting = self.process.stdout.readline() if self.process.stdout else ""
        if "127.0.0.1:" not in greeting:
            self._end_process()
            raise StoreError(f"the emulator did not start: run `{' '.join(command)}` to see why")
        self.host = greeting.split()[-1]
        self._owner = os.getpid()
        self._previous_host = os.environ.get(HOST_VARIABLE)
        os.environ[HOST_VARIABLE] = self.host
        atexit.register(self.stop)

    def stop(self) -> None:
        """End the emulator, and with it all its tables."""
        atexit.unregister(self.stop)
        if os.getpid() == self._owner:  # a forked child leaves it to its parent
            self._end_process()
        if os.environ.get(HOST_VARIABLE) == self.host:
            del os.environ[HOST_VARIABLE]
            if self._previous_host is not None:
                os.environ[HOST_VARIABLE] = self._previous_host

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _end_process(self) -> None:
        with self.process:
            self.process.kill()


def find_emulator() -> Path:
    """Look on PATH, in the Google Cloud SDK, and beside this Python."""
    folders = os.get_exec_path()
    if gcloud := shutil.which("gcloud"):
        folders.append(str(Path(gcloud).resolve().parents[1] / "platform" / "bigtable-emulator"))
    folders.append(str(Path(sys.executable).parent))
    if found := shutil.which(_PROGRAM, path=os.pathsep.join(folders)):
        return Path(found)
    raise StoreError(
        f"the Bigtable emulator was not found: run `gcloud components install bigtable`, "
        f"or put {_PROGRAM} on PATH"
    )
