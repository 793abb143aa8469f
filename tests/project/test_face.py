"""What is released keeps working: names may be added here, and never removed."""

import subprocess
import sys

import stepfeed as sf

RELEASED = """
    Batch Blend EpisodeLog Feed Layout Plan Recipe SampleId Source Step StepfeedError Store Window
    forecast index interleave open_bigtable plan_step plan_updates put_back schedules subbatching
    take
"""
HEAVY = "{'torch', 'numba', 'numpy', 'pyarrow', 'pydantic', 'transformers', 'matplotlib'}"


def imported_after(code):
    code += f"; import sys; print(*sorted({HEAVY} & set(sys.modules)))"
    return subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_the_public_names():
    assert sf.__all__ == dir(sf) == sorted([*RELEASED.split(), "Group", "SkipSample"])
    assert all(getattr(sf, name).__doc__ for name in sf.__all__)


def test_importing_loads_nothing_heavy():
    assert imported_after("import stepfeed, stepfeed.cli.app") == []


def test_a_feed_loads_no_framework():
    recipe = "sf.Recipe(sources={'a': [[1, 2]]}, samples_per_step=1)"
    loaded = imported_after(f"import stepfeed as sf; list(sf.Feed({recipe}))")
    assert "numba" in loaded
    assert not {"torch", "transformers", "matplotlib"} & set(loaded)
