"""The code in the first release's manual still runs, each page in an empty folder."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from release.runs import STORED

PAGES = sorted((STORED / "manual").glob("*.txt"))


def test_no_page_is_missing():
    assert len(PAGES) == 15


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_code_still_runs(page, tmp_path):
    shutil.copy(page, tmp_path / "page.py")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        [sys.executable, "page.py"],
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
