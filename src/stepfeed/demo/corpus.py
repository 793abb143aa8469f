"""Real text that every machine has: the Python standard library's own."""

import ast
import json
import sysconfig
import tokenize
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from pydoc_data.topics import topics


def write_corpus(folder: Path) -> None:
    """Write three sources of very different lengths."""
    (folder / "topics").mkdir(parents=True, exist_ok=True)
    modules = {}
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        with tokenize.open(path) as file:
            if code := file.read():
                modules[path.stem] = code
    _write_records(folder / "modules.jsonl", modules.items())
    docstrings = ((name, text) for name, code in modules.items() for text in _docstrings(code))
    _write_records(folder / "docstrings.jsonl", docstrings)
    for name, text in topics.items():
        (folder / "topics" / f"{name}.txt").write_text(text, encoding="utf-8")


def _docstrings(code: str) -> Iterator[str]:
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(code)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and (text := ast.get_docstring(node)):
            yield text.encode(errors="replace").decode()


def _write_records(path: Path, texts: Iterable[tuple[str, str]]) -> None:
    with path.open("w", encoding="utf-8") as file:
        for module, text in texts:
            print(json.dumps({"module": module, "text": text}), file=file)
