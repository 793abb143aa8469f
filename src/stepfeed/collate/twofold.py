"""Samples of two sequences: a preference pair, or an encoder's source and a decoder's target."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np

from stepfeed._forms import ANSWERS, Twofold
from stepfeed._types import IGNORED, Ints
from stepfeed.batching.layout import width_for
from stepfeed.batching.micro_batch import MicroBatch
from stepfeed.collate.arrays import PAD_ID
from stepfeed.collate.tokens import TokenRow

PAIR_COUNT = "pair_count"  # in a batch of pairs, and in no other
DECODER_MASK = "decoder_attention_mask"  # in a batch of sources and targets


class TwoRows(NamedTuple):
    """Such a sample, as default collation takes it."""

    kind: Twofold
    rows: tuple[TokenRow, ...]
    per_sample: Mapping[str, Any]

    @classmethod
    def of(cls, kind: Twofold, sample: Mapping[str, Any], keep: Sequence[str]) -> "TwoRows":
        if kind == "preference":
            rows = [TokenRow(sample[side]["input_ids"], sample[side]["labels"]) for side in ANSWERS]
        else:
            rows = [TokenRow(sample["input_ids"]), TokenRow(sample["labels"])]
        return cls(kind, tuple(rows), {name: sample[name] for name in keep})


def sequence_sizes(firsts: Ints, wholes: Ints, sizes: Ints) -> Ints:
    """Share out each sample's size, which may be cut, taking from the longer sequence first.

    >>> sequence_sizes(np.array([90, 10, 60]), np.full(3, 100), np.full(3, 50)).tolist()
    [[40, 10], [10, 40], [25, 25]]
    """
    seconds = np.minimum(wholes - firsts, np.maximum(sizes - firsts, sizes // 2))
    return np.column_stack([sizes - seconds, seconds])


def of_sequences(micro: MicroBatch, rows: Sequence[TokenRow]) -> MicroBatch:
    """Return a micro-batch of pairs as one of their sequences. A padded pair was one wide row."""
    split = copy(micro)
    split.lengths = np.array([len(row.ids) for row in rows], np.int64)
    if not micro.packed:
        split.rows, split.width = 2 * micro.rows, micro.width // 2
    return split


def translation_arrays(samples: Sequence[TwoRows], micro: MicroBatch) -> dict[str, Any]:
    """Pad the sources and the targets, each to a width of their own."""

    def padded(side: int, padding: int) -> tuple[Ints, Ints]:
        sequences = [sample.rows[side].ids for sample in samples]
        lengths = np.zeros(micro.rows, np.int64)
        lengths[: len(sequences)] = list(map(len, sequences))
        is_token = np.arange(width_for(micro.layout, lengths).max()) < lengths[:, None]
        tokens = np.full(is_token.shape, padding, np.int64)
        tokens[is_token] = np.concatenate(sequences)
        return tokens, is_token.astype(np.int64)

    names = "input_ids", "attention_mask", "labels", DECODER_MASK
    return dict(zip(names, (*padded(0, PAD_ID), *padded(1, IGNORED)), strict=True))
