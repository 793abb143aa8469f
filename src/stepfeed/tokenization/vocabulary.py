"""What a tokenizer.json and its settings say of single tokens."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

# Byte-level tokenizers write a byte that prints as itself, and the others as letters from U+0100.
_PRINTED = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {256 + n: byte for n, byte in enumerate(sorted(set(range(256)).difference(_PRINTED)))}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Spellings(dict[int, bytes]):
    """The bytes that each id stands for, worked out when it is first met."""

    def __init__(self, backend: Any, is_byte_level: bool) -> None:
        added = backend.get_added_tokens_decoder()
        super().__init__({number: token.content.encode() for number, token in added.items()})
        self._backend = backend
        self._is_byte_level = is_byte_level

    def __missing__(self, number: int) -> bytes:
        token = str(self._backend.id_to_token(number))
        if self._is_byte_level:
            self[number] = token.translate(_BYTES).encode("latin-1", errors="replace")
        elif byte := re.fullmatch(r"<0x([0-9A-F]{2})>", token):
            self[number] = bytes.fromhex(byte[1])
        else:
            self[number] = token.replace("\u2581", " ").encode()
        return self[number]


def content_of(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def missing_tokens(
    definition: Mapping[str, Any], declared: Mapping[str, Any], special: Iterable[str]
) -> list[dict[str, Any]]:
    """Return the entries that transformers adds to `added_tokens`, from the settings beside it."""
    known = {token["content"] for token in definition.get("added_tokens") or ()}
    wanted = {token["content"]: (int(number), token) for number, token in declared.items()}
    if names := set(special).difference(known, wanted):
        vocabulary = definition["model"]["vocab"]
        if isinstance(vocabulary, list):  # Unigram's, with scores
            vocabulary = {entry[0]: number for number, entry in enumerate(vocabulary)}
        wanted |= {n: (vocabulary[n], {"special": True}) for n in names if n in vocabulary}
    return [
        {"id": number, "content": content, **{flag: bool(token.get(flag)) for flag in _FLAGS}}
        for content, (number, token) in sorted(wanted.items(), key=lambda item: item[1][0])
        if content not in known
    ]
