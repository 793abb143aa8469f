"""Writing the starter project, and running it."""

import json
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from stepfeed.demo.corpus import write_corpus
from stepfeed.errors import SettingError
from stepfeed.recipe.schema import recipe_schema

_STARTER = Path(__file__).with_name("starter")


def write_project(folder: Path, steps: int | None) -> None:
    """Write the project into a new or empty folder. One that is already there is left alone."""
    if find_spec("torch") is None:
        raise SettingError("the demo trains with PyTorch, which is missing: pip install torch")
    script = (_STARTER / "train.py").read_bytes()
    if folder.exists() and any(folder.iterdir()):
        if (folder / "train.py").is_file() and (folder / "train.py").read_bytes() == script:
            if steps is not None:
                raise SettingError(f"{folder} has its recipe already: edit `steps` there")
            return
        raise SettingError(
            f"{folder} has other files in it: name a new folder. If it is your edited project, "
            "run its train.py with Python"
        )
    write_corpus(folder / "corpus")
    recipe = (_STARTER / "recipe.yaml").read_text()
    if steps is not None:
        recipe = re.sub(r"(?m)^steps: \d+", f"steps: {steps}", recipe)
    (folder / "recipe.yaml").write_text(recipe)
    (folder / "recipe.schema.json").write_text(json.dumps(recipe_schema(), indent=2))
    (folder / "train.py").write_bytes(script)
    print(
        f"Wrote a corpus, recipe.yaml and train.py to {folder}. They are yours to edit.", flush=True
    )


def run_project(folder: Path) -> int:
    return subprocess.run(
        [sys.executable, str(folder.absolute() / "train.py")], check=False
    ).returncode
