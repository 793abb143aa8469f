import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "self_play_files.py"


def test_the_learner_improves_on_a_growing_folder():
    output = subprocess.check_output([sys.executable, EXAMPLE, "--steps", "160"], text=True)
    before, after = map(int, re.search(r"(\d+)% before, (\d+)% after", output).groups())
    assert after >= max(before + 10, 65)
    assert int(re.search(r"(\d+) old games deleted", output)[1]) > 0
