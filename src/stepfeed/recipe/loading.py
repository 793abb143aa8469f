"""A recipe file -> a recipe, with errors that give the file and line."""

import glob
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node

from stepfeed._limits import MAX_RECIPE_BYTES, MAX_RECIPE_DEPTH, MAX_RECIPE_VALUES
from stepfeed.errors import KeyedError, SettingError

Built = TypeVar("Built")

FORMAT = 1
_TOO_DEEP = f"it is nested deeper than the limit of {MAX_RECIPE_DEPTH} levels: flatten it"
_LARGEST = f"{MAX_RECIPE_BYTES >> 20} MB"


def load(build: Callable[..., Built], path: Path) -> Built:
    text = _read(path)
    settings = _parse(path, text)
    try:
        settings = _with_text_keys(settings, depth=2)
        settings.pop("$schema", None)
        _check_format(settings.pop("format", FORMAT))
        return build(**_anchored(settings, path.absolute().parent))
    except KeyedError as error:
        raise SettingError(f"{path}, line {_line_of(text, error.keys)}: {error}") from None


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_RECIPE_BYTES + 1)
    except OSError as error:
        raise SettingError(f"cannot read the recipe {path}: {error.strerror}") from None
    if len(raw) > MAX_RECIPE_BYTES:
        raise SettingError(f"{path} is over {_LARGEST}, the limit: pass the recipe, not the data")
    encoding = json.detect_encoding(raw)
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, "replace").count("\n") + 1
        raise SettingError(f"{path}, line {line}: not UTF-8 text: save it as UTF-8") from None


def _parse(path: Path, text: str) -> dict[Any, Any]:
    try:
        if path.suffix.lower() == ".json":
            settings = json.loads(text, object_pairs_hook=_without_repeats)
            _check_size(settings, len(text))
        else:
            yaml = YAML(typ="safe", pure=True)
            root = yaml.compose(text)
            _check_size(root, len(text))  # first, since `<<` copies what its aliases name
            settings = root and yaml.constructor.construct_document(root)
    except json.JSONDecodeError as error:
        raise SettingError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = str(error.problem).partition(" with value")[0]
        if "alias" in f"{error.context} {problem}":
            problem += "; put a glob that starts with * in quotes"
        raise SettingError(f"{path}, line {mark.line + 1}: not valid YAML: {problem}") from None
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        reason = _TOO_DEEP if isinstance(error, RecursionError) else str(error).partition("\n")[0]
        raise SettingError(f"{path}: cannot be read as a recipe: {reason}") from None
    if not isinstance(settings, dict):
        raise SettingError(f"{path}, line 1: a recipe is a mapping, with keys such as `sources`")
    return settings


def _check_size(root: Any, written: int) -> None:
    """Walk JSON values or YAML nodes level by level, following an alias each time it occurs."""
    level, values, characters = [root], 0, 0
    for _ in range(MAX_RECIPE_DEPTH):
        below: list[Any] = []
        for item in level:
            content = item.value if isinstance(item, Node) else item
            if isinstance(content, str):
                characters += len(content)
            elif isinstance(content, list | dict):
                values += len(content)
                if isinstance(item, MappingNode):
                    content = [node for pair in content for node in pair]
                below += content.values() if isinstance(content, dict) else content
            # Without aliases, a file has fewer values than characters.
            if values > max(MAX_RECIPE_VALUES, written) or characters > MAX_RECIPE_BYTES:
                raise ValueError(
                    f"its aliases expand to over the limit of {MAX_RECIPE_VALUES:,} values or "
                    f"{_LARGEST}: use fewer aliases within aliases"
                )
        if not (level := below):
            return
    raise ValueError(_TOO_DEEP)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} is there twice; remove one")
        mapping[key] = value
    return mapping


def _with_text_keys(value: Any, depth: int) -> Any:
    """Copy the outer mappings. YAML reads a source named 2024 as a number."""
    if not isinstance(value, dict) or depth == 0:
        return value
    return {str(key): _with_text_keys(each, depth - 1) for key, each in value.items()}


def _check_format(found: object) -> None:
    if found != FORMAT:
        newer = isinstance(found, int) and found > FORMAT
        fix = "upgrade stepfeed" if newer else f"set it to {FORMAT}"
        raise KeyedError(("format",), f"this release reads format {FORMAT}, not {found!r}: {fix}")


def _anchored(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Make the paths in `settings` independent of the working folder."""

    def anchor(path: Any) -> Any:
        if not isinstance(path, str) or not path or "://" in path:
            return path
        return str(folder / _from_home(path))

    def anchor_glob(pattern: Any) -> Any:
        anchored = anchor(pattern)
        if anchored is pattern or Path(anchored).exists():
            return anchored
        return str(Path(glob.escape(str(folder))) / _from_home(pattern))

    def anchor_member(member: Any) -> dict[str, Any]:
        keys = _with_text_keys(member, depth=2) if isinstance(member, dict) else {"data": member}
        if "sources" in keys:
            return anchor_sources(keys)
        data = keys.get("data")
        keys["data"] = [*map(anchor_glob, data)] if isinstance(data, list) else anchor_glob(data)
        if isinstance(window := keys.get("window"), dict):
            window["journal"] = anchor(window.get("journal"))
        return keys

    def anchor_sources(keys: dict[str, Any]) -> dict[str, Any]:
        if isinstance(sources := keys.get("sources"), dict):
            keys["sources"] = {name: anchor_member(member) for name, member in sources.items()}
        return keys

    settings["cache"] = anchor(settings.get("cache") or ".stepfeed")
    tokenizer = settings.get("tokenizer")
    if isinstance(tokenizer, str) and tokenizer != "bytes":
        is_local = tokenizer.startswith((".", "~")) or tokenizer.endswith(".json")
        if is_local or Path(anchor(tokenizer)).exists():
            settings["tokenizer"] = anchor(tokenizer)
    if "chat_template" in settings:
        settings["chat_template"] = anchor(settings["chat_template"])
    return anchor_sources(settings)


def _from_home(path: str) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:  # no such user, so it is a file's name
        return Path(path)


def _line_of(text: str, keys: tuple[str | int, ...]) -> int:
    """Return the line of the innermost of `keys` that the file has."""
    try:
        node, line = YAML(typ="safe", pure=True).compose(text.replace("\t", " ")), 0
    except YAMLError:  # JSON that is not YAML
        return 1
    for key in keys:
        pairs = node.value if isinstance(node, MappingNode) else []
        found = [(name, value) for name, value in pairs if name.value == str(key)]
        if not found:
            break
        line, node = found[0][0].start_mark.line, found[0][1]
    return line + 1
