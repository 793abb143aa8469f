"""`python clean_exit.py SCRIPT ...` runs a rank's script, and fails if gloo outlives its group.

A gloo thread that is still at work when Python exits aborts the process. That is too rare to
test for, but a thread that is left running shows every time.
"""

import runpy
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import torch.distributed as dist
from torch.distributed import destroy_process_group


def gloo_is_running():
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # it has just ended
            if "gloo" in (thread / "comm").read_text():
                return True
    return False


def destroy_and_check():
    assert gloo_is_running()
    destroy_process_group()
    deadline = time.monotonic() + 10  # the system lists a joined thread for a moment longer
    while gloo_is_running():
        assert time.monotonic() < deadline, "something still holds the process group"
        time.sleep(0.01)


if __name__ == "__main__":
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).parent)
    with patch.object(dist, "destroy_process_group", destroy_and_check):
        runpy.run_path(sys.argv[0], run_name="__main__")
    assert not dist.is_initialized()
