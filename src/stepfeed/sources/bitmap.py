"""A bitmap with rank and select: how many bits are set before a place, and where the k-th is."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepfeed._jit import kernel, kernel_helper
from stepfeed._types import Ints
from stepfeed.sources.holdout import held_word

Words = NDArray[np.uint64]

BLOCK_WORDS = 8  # a cache line, and what one entry of the directory counts
_ONE = np.uint64(1)


class Bits(NamedTuple):
    """Stored words. If there are none, the words of `holdout` are computed as they are needed."""

    words: Words
    threshold: np.uint64
    flip: np.uint64  # all ones, for the rows that are not held out


class Bitmap(NamedTuple):
    bits: Bits
    ranks: Ints  # the bits that are set before each block, and then in all

    def select(self, ranks: Ints) -> Ints:
        return _select(*self.bits, self.ranks, np.ascontiguousarray(ranks, np.int64))

    def rank(self, places: Ints) -> Ints:
        return _rank(*self.bits, self.ranks, np.ascontiguousarray(places, np.int64))


def packed(mask: NDArray[np.bool_]) -> Words:
    words = np.zeros(-(-len(mask) // 64), np.uint64)
    words.view(np.uint8)[: -(-len(mask) // 8)] = np.packbits(mask, bitorder="little")
    return words


@kernel_helper
def _popcount(word: np.uint64) -> int:
    """LLVM makes one instruction of this."""
    word -= (word >> _ONE) & np.uint64(0x5555555555555555)
    pairs = np.uint64(0x3333333333333333)
    word = (word & pairs) + ((word >> np.uint64(2)) & pairs)
    word = (word + (word >> np.uint64(4))) & np.uint64(0x0F0F0F0F0F0F0F0F)
    return np.int64((word * np.uint64(0x0101010101010101)) >> np.uint64(56))  # type: ignore[return-value]


@kernel_helper
def _lowest_bit(word: np.uint64) -> int:
    return _popcount(~word & (word - _ONE))


@kernel_helper
def _word(words: Words, threshold: np.uint64, flip: np.uint64, index: int) -> np.uint64:
    return words[index] if len(words) else held_word(index, threshold) ^ flip


@kernel
def holdout_words(threshold: np.uint64, flip: np.uint64, first: int, count: int) -> Words:
    """Return the bits of `count` rows, from a multiple of 64 on."""
    words = np.empty(-(-count // 64), np.uint64)
    for index in range(len(words)):
        words[index] = held_word(first // 64 + index, threshold) ^ flip
    if count % 64:
        words[-1] &= (_ONE << np.uint64(count % 64)) - _ONE
    return words


@kernel
def block_counts(words: Words) -> Ints:
    counts = np.zeros(-(-len(words) // BLOCK_WORDS), np.int64)
    for index in range(len(words)):
        counts[index // BLOCK_WORDS] += _popcount(words[index])
    return counts


@kernel
def compress(words: Words, values: NDArray[Any]) -> Ints:
    """Return the values whose bit is set."""
    total = 0
    for word in words:
        total += _popcount(word)
    kept, count = np.empty(total, np.int64), np.uint64(0)
    for index in range(len(words)):
        word = words[index]
        while word:
            kept[count] = values[np.uint64(64 * index + _lowest_bit(word))]
            word, count = word & (word - _ONE), count + _ONE
    return kept


@kernel
def _select(words: Words, threshold: np.uint64, flip: np.uint64, ranks: Ints, wanted: Ints) -> Ints:
    places, index, word = np.empty(len(wanted), np.int64), 0, np.uint64(0)
    for at in range(len(wanted)):
        if not 0 <= wanted[at] < ranks[-1]:
            raise IndexError("fewer rows are kept")
        if not word or wanted[at] != wanted[at - 1] + 1:  # else it is the same word's next bit
            block = int(np.searchsorted(ranks, wanted[at], side="right")) - 1
            index, before = block * BLOCK_WORDS, wanted[at] - ranks[block]
            word = _word(words, threshold, flip, index)
            while before >= _popcount(word):
                index, before = index + 1, before - _popcount(word)
                word = _word(words, threshold, flip, index)
            for _ in range(before):
                word &= word - _ONE
        places[at] = 64 * index + _lowest_bit(word)
        word &= word - _ONE
    return places


@kernel
def _rank(words: Words, threshold: np.uint64, flip: np.uint64, ranks: Ints, places: Ints) -> Ints:
    counts = np.empty(len(places), np.int64)
    for at in range(len(places)):
        last, block = places[at] // 64, places[at] // (64 * BLOCK_WORDS)
        below = (_ONE << np.uint64(places[at] % 64)) - _ONE
        counts[at] = ranks[block] + _popcount(_word(words, threshold, flip, last) & below)
        for index in range(block * BLOCK_WORDS, last):
            counts[at] += _popcount(_word(words, threshold, flip, index))
    return counts
