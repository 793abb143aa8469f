"""Paths, globs and folders -> files, in an order that is the same on every machine."""

# os.path is several times quicker over a million files, and its questions never raise.
# ruff: noqa: PTH100, PTH110, PTH111, PTH112, PTH113, PTH118, PTH119, PTH122, PTH207

import glob
import os
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from stepfeed.errors import DataError, suggest
from stepfeed.indexing.settings import IndexSettings
from stepfeed.readers.blocks import where

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".jsonlines")
DELIMITERS = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
COLUMNAR_SUFFIXES = (".parquet", ".arrow", ".feather")
SOURCE_SUFFIXES = (".md", ".rst", ".py", ".ipynb", ".js", ".log", ".yaml", ".yml")

_RECORD_SUFFIXES = {*JSON_SUFFIXES, *DELIMITERS, *COLUMNAR_SUFFIXES}
_NOT_DATA = ("_SUCCESS", "_metadata", "_common_metadata")  # Spark and Dask leave these
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
_PATH_LIKE = re.compile(r"(?!\w+://)(\S*/\S*|\S+\.[a-zA-Z*][\w*]{0,9})")
_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")


def suffix_of(path: Path) -> str:
    """Return the suffix that may name a file's format.

    >>> suffix_of(Path("a.v2.JSONL.gz"))
    '.jsonl'
    """
    return os.path.splitext(_COMPRESSED.sub("", path.name.lower()))[1]


def looks_like_path(name: str | os.PathLike[str]) -> bool:
    """Tell a path from a text, even if it has a typo.

    >>> [looks_like_path(name) for name in ("corpus/*", "my books/a.jsonl.gz", "It is 9 a.m")]
    [True, True, False]
    """
    if not isinstance(name, str):
        return True
    if len(name) > 4096 or "\n" in name:
        return False
    known = suffix_of(Path(name)) in (*_RECORD_SUFFIXES, ".txt", ".idx", ".bin", ".tar")
    return known or bool(_PATH_LIKE.fullmatch(name)) or os.path.exists(name)


def find_files(patterns: Sequence[str | os.PathLike[str]], settings: IndexSettings) -> list[Path]:
    """Return the files of each pattern in turn. Every pattern must match, and no file twice."""
    files: list[Path] = []
    for pattern in patterns:
        for name in _expand_ranges(os.path.expanduser(pattern)):
            files += _matches(name, settings)
    _refuse_repeats(files, settings.source)
    return files


def _refuse_repeats(files: Sequence[Path], source: str) -> None:
    """A file may be reached twice by two spellings, or through a link to its folder."""
    real_folder = cache(os.path.realpath)
    seen = set()
    for file in files:
        folder, name = os.path.split(file)
        if (place := (real_folder(folder), name)) in seen:
            raise DataError(
                f"source {source!r} names {where(file)} twice: name it once, and use `weight` or "
                "`epochs` to repeat data"
            )
        seen.add(place)


def _expand_ranges(pattern: str) -> Iterator[str]:
    """Expand `{08..10}` as a shell does.

    >>> list(_expand_ranges("part-{08..10}.tar"))
    ['part-08.tar', 'part-09.tar', 'part-10.tar']
    """
    if not (found := _RANGE.search(pattern)) or os.path.lexists(pattern):
        yield pattern
        return
    first, last = sorted(found.groups(), key=int)
    for number in range(int(first), int(last) + 1):
        digits = str(number).zfill(len(first))
        yield from _expand_ranges(pattern[: found.start()] + digits + pattern[found.end() :])


def _matches(pattern: str, settings: IndexSettings) -> list[Path]:
    path = Path(pattern)
    if os.path.isfile(path):
        return [path]
    if os.path.isfile(f"{pattern}.idx"):  # Megatron's files go by their prefix
        return [Path(f"{pattern}.idx")]
    is_folder = os.path.isdir(path)
    wildcard = f"{glob.escape(pattern)}/**" if is_folder else pattern
    in_cache = os.path.join(os.path.abspath(settings.cache), "")
    names = sorted(glob.glob(wildcard, recursive=True))
    files = [
        Path(name)
        for name in names
        if (os.path.isfile(name) or not os.path.exists(name))  # a broken link must be noticed
        and os.path.basename(name) not in _NOT_DATA
        and not os.path.abspath(name).startswith(in_cache)
    ]
    if not files:
        raise DataError(f"source {settings.source!r}: {_why_nothing(path)}")
    suffixes = {suffix_of(file) for file in files} if is_folder else set()
    if suffixes & _RECORD_SUFFIXES and suffixes - _RECORD_SUFFIXES:
        raise DataError(
            f"source {settings.source!r}: the folder {where(path)} holds files of several kinds "
            f"({sorted(suffixes)}): choose with a glob, such as "
            f"{where(path / '**' / f'*{min(suffixes & _RECORD_SUFFIXES)}*')}"
        )
    return files


def _why_nothing(path: Path) -> str:
    name = where(path)
    if re.match(r"\w\w+:/", name):
        return f"{name} is a URL: download or mount the data, and give its path"
    if os.path.isdir(path):
        return f"the folder {name} has no files"
    if os.path.exists(path):
        return f"{name} is not a regular file: save the data to one"
    if re.search(r"[*?[]", name):
        return f"no file matches {name}: check the folder and the pattern"
    try:
        advice = suggest(path.name, sorted(other.name for other in path.parent.iterdir()))
    except OSError:
        advice = ""
    if not advice.startswith("did you mean"):
        advice = "check the path (an episode log must first be made, by stepfeed.EpisodeLog(path))"
    return f"{name} does not exist: {advice}"
