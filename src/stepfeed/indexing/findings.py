"""What reading some records showed, beside their tokens. It is kept in the shard's entry."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from stepfeed._corrections import RULES_VERSION, Correction
from stepfeed.collate.fields import SAMPLE, TOKEN, other_numbers
from stepfeed.collate.tokens import LIKELY_MASKS, MASKS, SURE_FIELDS
from stepfeed.indexing.catalog import Entry
from stepfeed.indexing.parts import MOST_NAMES
from stepfeed.readers.blocks import Parsed
from stepfeed.readers.fields import columns_for
from stepfeed.tokenization.classes import Label
from stepfeed.tokenization.records import Encoded
from stepfeed.tokenization.shapes import Shape
from stepfeed.tokenization.texts import TextEncoder
from stepfeed.tokenization.tokenizer import Tokenizer


@dataclass
class Findings:
    kinds: dict[str, str] = field(default_factory=dict)
    corrections: set[Correction] = field(default_factory=set)
    left_out: set[str] = field(default_factory=set)
    rivals: set[str] = field(default_factory=set)
    notices: dict[str, int] = field(default_factory=dict)
    dropped: Counter[str] = field(default_factory=Counter)
    closing: list[int] = field(default_factory=list)
    variant: str = ""
    label_types: set[str] = field(default_factory=set)
    class_names: set[str] = field(default_factory=set)
    pair_advice: str = ""
    unused_label: str = ""

    def add_tokenizer(self, tokenizer: Tokenizer, shape: Shape) -> None:
        self.variant = tokenizer.variant
        if shape.kind in ("text", "class"):
            self.closing = TextEncoder(tokenizer).closing

    def add(self, file: int, batch: Parsed, shape: Shape, encoded: Encoded | None) -> None:
        self.corrections.update(batch.corrections)
        if encoded is not None:
            self.corrections.update(encoded.corrections)
            self.dropped.update(encoded.dropped)
        self.notices = dict.fromkeys(batch.notices, file) | self.notices
        self.rivals.update(shape.rivals)
        kinds, keep = shape.fields.kinds, (*(shape.fields.keep or ()), *shape.fields.recognized)
        self.kinds = merged_kinds(self.kinds, {name: kinds.get(name, SAMPLE) for name in keep})
        if kinds.get("labels") == SAMPLE:
            self.kinds["labels"] = SAMPLE
            is_named_otherwise = shape.fields.class_field is not None
            self.corrections.add(
                Correction.USUAL_NAMES if is_named_otherwise else Correction.SAMPLE_LABELS
            )
        self.pair_advice = self.pair_advice or shape.pair_advice
        self.unused_label = self.unused_label or shape.unused_label
        if shape.kind == "class" and encoded is not None:
            self._add_labels([row.per_sample["labels"] for row in encoded.rows])
        if shape.kind != "tokens" or encoded is None:
            return
        if masks := {name for row in encoded.rows for name in MASKS if name in row.per_token}:
            self.kinds |= dict.fromkeys(masks, TOKEN)
            self.corrections.update(
                Correction.USUAL_NAMES if name in LIKELY_MASKS else Correction.MASKS
                for name in masks
            )
        self.left_out.update(set(LIKELY_MASKS).intersection(shape.fields.unused))
        first = batch.records[0] if isinstance(batch.records, list) and batch.records else None
        numbers = [*batch.unread, *(other_numbers(first) if isinstance(first, Mapping) else ())]
        used = columns_for([*shape.names, *SURE_FIELDS, *keep], numbers)
        self.left_out.update(str(name) for name in numbers if name not in used)

    def _add_labels(self, labels: list[Label]) -> None:
        self.kinds["labels"] = SAMPLE
        self.label_types.update(type(label).__name__ for label in labels)
        if len(self.class_names) <= MOST_NAMES:  # past that, the source is refused
            self.class_names.update(label for label in labels if isinstance(label, str))

    def noted_in(self, entry: Entry) -> Entry:
        return replace(
            entry,
            kinds=self.kinds,
            rules=RULES_VERSION,
            corrections=sorted(correction.name for correction in self.corrections),
            left_out=sorted(self.left_out),
            rivals=sorted(self.rivals),
            notices=self.notices,
            dropped=dict(self.dropped),
            closing=self.closing,
            variant=self.variant,
            label_types=sorted(self.label_types),
            class_names=sorted(self.class_names),
            pair_advice=self.pair_advice,
            unused_label=self.unused_label,
        )


def merged_kinds(one: Mapping[str, str], other: Mapping[str, str]) -> dict[str, str]:
    """A field that is as long as the tokens in some files only is so by chance."""
    return {**one, **{n: kind if one.get(n, kind) == kind else SAMPLE for n, kind in other.items()}}
