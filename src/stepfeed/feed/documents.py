"""Samples under concat: loaded document by document, and given a segment for each."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepfeed._jit import kernel
from stepfeed._samples import EPOCH, ROW, Samples
from stepfeed._types import IGNORED, Ints
from stepfeed.batching.micro_batch import MicroBatch
from stepfeed.collate.tokens import TokenRow
from stepfeed.feed.loader import Loader, Watcher, map_unskipped
from stepfeed.sources.contents import Contents
from stepfeed.sources.documents import Documents
from stepfeed.stores.dataset import Skipped


class ConcatLoader(Loader):
    def __init__(
        self, documents: Documents, contents: Contents, seed: int, for_default: bool
    ) -> None:
        super().__init__(documents.dataset, contents, seed, for_default=False)
        self._documents = documents
        self._gives_rows = for_default

    def load(self, samples: Samples, watch: Watcher | None = None) -> list[Any]:
        spans = self._documents.spans(samples.rows, samples.starts, samples.stops)
        parts = samples[spans.samples]
        parts.table[:, ROW:EPOCH] = np.column_stack([spans.rows, spans.starts, spans.stops])
        pieces, rows = super().load(parts, watch), spans.rows.tolist()
        documents = map_unskipped(self._contents.collatable, pieces, spans.rows, parts.sizes)
        loaded: list[Any] = []
        for first, stop in pairwise([*np.flatnonzero(spans.offsets == 0).tolist(), len(rows)]):
            own = documents[first:stop]
            if skipped := [each for each in own if isinstance(each, Skipped)]:
                loaded.append(skipped[0])
                continue
            row = self._documents.joined(own, rows[first:stop])
            loaded.append(row if self._gives_rows else self._as_given(row, own, pieces[first]))
        return loaded

    def _as_given(self, row: TokenRow, documents: Sequence[TokenRow], like: Any) -> Any:
        """Return a sample for the user's own collate."""
        if self._documents.separate:
            positions = np.concatenate([np.arange(len(each.ids)) for each in documents])
            return row.as_sample() | {"position_ids": positions}
        return row.as_sample() if isinstance(like, Mapping) else row.ids


def separate_documents(
    sources: Mapping[int, Documents],
    samples: Samples,
    micro_batches: Sequence[MicroBatch],
    batches: Sequence[dict[str, Any]],
) -> None:
    """Give each document of these sources a segment. `samples` are the members, end to end."""
    members, within = [], []
    for source, own in samples.by_source() if sources else ():
        if source in sources:
            spans = sources[source].spans(
                samples.rows[own], samples.starts[own], samples.stops[own]
            )
            members.append(own[spans.samples])
            within.append(spans.offsets)
    if not members:
        return
    order = (member := np.concatenate(members)).argsort(kind="stable")
    member, offsets = member[order], np.concatenate(within)[order]
    firsts = np.cumsum([0, *(len(micro.members) for micro in micro_batches)])
    parts = pairwise(member.searchsorted(firsts).tolist())
    for data, first, (begin, end) in zip(batches, firsts.tolist(), parts, strict=False):
        if begin < end:
            segments = data["cu_seq_lens_q"]
            edges = data.setdefault("cu_sample_lens", segments)[member[begin:end] - first]
            rows = data["position_ids"][0], data["labels"][0]
            segments, longest = _split(segments, edges + offsets[begin:end], *rows)
            data["cu_seq_lens_q"], data["cu_seq_lens_k"] = segments, segments.copy()
            data["max_length_q"] = data["max_length_k"] = longest


@kernel
def _split(
    segments: NDArray[np.int32], edges: Ints, positions: Ints, labels: Ints
) -> tuple[NDArray[np.int32], int]:
    """Start a segment at each edge that starts none. Return all boundaries, and the longest."""
    merged, count, next_edge = np.empty(len(segments) + len(edges), np.int32), 1, 0
    merged[0] = 0
    for segment in range(1, len(segments)):
        end = segments[segment]
        while next_edge < len(edges) and edges[next_edge] < end:
            edge, next_edge = edges[next_edge], next_edge + 1
            if edge > merged[count - 1]:
                merged[count], count = edge, count + 1
                labels[edge] = IGNORED
                stop = min(edges[next_edge], end) if next_edge < len(edges) else end
                for position in range(stop - edge):
                    positions[edge + position] = position
        merged[count], count = end, count + 1
    return merged[:count], int((merged[1:count] - merged[: count - 1]).max())
