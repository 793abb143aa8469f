"""The captioner example learns, within both budgets, past its corrupt image."""

import re

from training.example_jobs import run_scripts, script


def test_the_captioner_learns_from_an_energon_folder(warm_process, tmp_path):
    command = script, "captioner.py", tmp_path / "shapes", "--steps", 18
    [printed] = warm_process.submit(run_scripts, tmp_path, command).result()
    steps = re.findall(r"loss ([\d.]+), at most (\d+) characters, (\d+) patches", printed)
    losses, characters, patches = zip(*(map(float, step) for step in steps), strict=True)
    assert len(losses) == 18
    assert float(re.search(r"validation loss ([\d.]+)", printed)[1]) < losses[0] / 4
    assert max(characters) <= 128
    assert 48 < max(patches) <= 64
    assert re.search(r"shard-0\.tar, key '0005'.*its image is corrupt", printed)
