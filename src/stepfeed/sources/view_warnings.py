"""Views that are set, but cannot do for some source what they were set for."""

from collections.abc import Iterator

import numpy as np

from stepfeed.sources.buckets import Labels
from stepfeed.sources.documents import Documents
from stepfeed.sources.kept_rows import KeptRows
from stepfeed.sources.pieces import Pieces
from stepfeed.stores.dataset import Dataset

_NEEDS_EOS = "if its files hold many documents, set `eos`"
_LABELS_READ = 1000
_MANY_LABELS = 32


def of_holdout(dataset: Dataset, pieces: Pieces, holdout: float) -> Iterator[str]:
    rows = pieces.rows
    if holdout and isinstance(rows, KeptRows) and not rows.left_out.held_out:
        fix = _NEEDS_EOS if _has_one_row_a_file(dataset) else "raise its `holdout`, or set it to 0"
        yield f"has none of its {len(rows):,} rows held out: {fix}"


def of_concat(documents: Documents, is_plain_text: bool) -> Iterator[str]:
    if documents.separate and _has_one_row_a_file(documents.dataset):
        yield f"has only whole files for `separate_documents` to keep apart: {_NEEDS_EOS}"
    if not is_plain_text:
        yield (
            "is joined and cut, but is not plain text: an answer may lose its question. If it has "
            "chats, give it an `oversize` of its own, such as skip"
        )


def of_buckets(labels: Labels, rows: int) -> Iterator[str]:
    distinct = set(labels(np.arange(count := min(rows, _LABELS_READ))))
    is_measured = any(isinstance(label, float) and label % 1 for label in distinct)
    if len(distinct) > _MANY_LABELS and (is_measured or 2 * len(distinct) > count):
        yield (
            f"has {len(distinct):,} `bucket` labels in its first {count:,} rows, and two labels "
            "never share a micro-batch. To batch by length, remove `bucket`: the planner does "
            "that by `sizes`"
        )


def _has_one_row_a_file(dataset: Dataset) -> bool:
    return dataset.file_list is not None and len(dataset.file_list.files) == len(dataset)
