"""How long a new process takes to import stepfeed, and to have its first step.

python benchmarks/startup.py
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RECIPE = "{tokens_per_step: 4096, tokenizer: bytes, sources: {a: a.jsonl, b: a.jsonl}}"
FIRST_STEP = (
    "import stepfeed as sf; layout = sf.Layout(1024, packed={});"
    "next(iter(sf.Feed(sf.Recipe.load('recipe.yaml'), layout, dp_rank=0, dp_size=2)))"
)


def seconds(code, folder, kernels):
    began = time.perf_counter()
    environment = os.environ | {"NUMBA_CACHE_DIR": str(folder / kernels)}
    command = [sys.executable, "-c", code]
    subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
    return time.perf_counter() - began


def main(folder):
    texts = (json.dumps({"text": "x" * (row % 500)}) for row in range(1, 500))
    (folder / "a.jsonl").write_text("\n".join(texts))
    (folder / "recipe.yaml").write_text(RECIPE)

    def best(code, kernels="none"):
        return min(seconds(code, folder, kernels) for _ in range(5))

    times = {
        "`import numba`, for scale": best("import numba"),
        "`import stepfeed`": best("import stepfeed"),
    }
    for name, packed in ("padded", False), ("packed", True):
        code = FIRST_STEP.format(packed)
        times[f"first step, {name}, compiling"] = seconds(code, folder, name)
        times[f"first step, {name}"] = best(code, name)
    print("| a new process | seconds | against `import numba` |\n| --- | --- | --- |")
    for name, each in times.items():
        print(f"| {name} | {each:.2f} | {each / next(iter(times.values())):.1f}x |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
