"""Encodes each distinct word once. Before version 1, the library is far slower than a look-up."""

import re
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MOST_BYTES = 64 << 20  # of memory, roughly. Past it, the cache starts again
_ENTRY_BYTES = 150

_WORD = re.compile(r".(?:[^ ]+|(?<=\s) )*+", re.DOTALL)  # up to a space that follows no white space
# The patterns of Llama 3, Qwen2 and Qwen3.5. As in GPT-2's, no match runs past the end of a word.
PATTERNS = [
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?" + own + r"[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for own in (
        r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+",
        r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+",
        r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+",
    )
]


class WordCache:
    def __init__(self, encode: Callable[[Sequence[str]], list[Any]]) -> None:
        self._encode = encode  # to the library's encodings
        self._ids: dict[str, bytes] = {}
        self._bytes = 0

    def encode(self, texts: Sequence[str]) -> list[NDArray[Any]]:
        if self._bytes > _MOST_BYTES:
            self._ids, self._bytes = {}, 0
        ids, split = self._ids, list(map(_WORD.findall, texts))
        new = list(set[str]().union(*split).difference(ids))
        for word, encoding in zip(new, self._encode(new), strict=True):
            ids[word] = packed = array("I", encoding.ids).tobytes()
            self._bytes += _ENTRY_BYTES + len(word) + len(packed)
        return [np.frombuffer(b"".join(map(ids.__getitem__, each)), np.uintc) for each in split]


def has_separate_words(definition: Mapping[str, Any]) -> bool:
    """Return whether, under this tokenizer.json, a text's ids are sure to be those of its words."""
    splitter = definition.get("pre_tokenizer") or {}
    *splits, last = splitter.get("pretokenizers") or [splitter]
    patterns = [_is_known_pattern(step) for step in splits if step["type"] != "Digits"]
    return (
        definition.get("normalizer") in (None, {"type": "NFC"})
        and last.get("type") == "ByteLevel"
        and not last["add_prefix_space"]
        and all(patterns)
        and bool(patterns or last.get("use_regex", True))
        and not definition["model"].get("dropout")
        and not any(
            " " in token["content"] or token["rstrip"] or token["single_word"]
            for token in definition.get("added_tokens") or ()
        )
    )


def _is_known_pattern(step: Mapping[str, Any]) -> bool:
    is_isolated = step["type"] == "Split" and step["behavior"] == "Isolated"
    return is_isolated and step["pattern"].get("Regex") in PATTERNS
