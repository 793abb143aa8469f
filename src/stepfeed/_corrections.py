"""Changes to the reading rules that give some data other samples than a release did.

An index and a state record the version of the rules that made them. To correct a rule, add a member
with the next version, and have the code that applies the rule report it for the data concerned.
"""

from collections.abc import Iterable
from enum import Enum


class Correction(Enum):
    SAMPLE_LABELS = 2, "`labels` that are not one a token now belong to the whole sample"
    MASKS = 2, "a file's loss masks now reach the batch, and may be one shorter than its tokens"
    UNNAMED_COLUMN = 2, "a header with an unnamed index column is no longer taken for a title"
    LONE_SURROGATE = 2, "half an emoji in an unused field no longer makes a bad record"
    PADDING = 2, "padding is now dropped from Python data, as from files"
    TEXT_FIRST = 2, "`text` now wins over `input_ids` in Python data, as in files"
    BAD_TOKENS = 2, "`bad_records: skip` now applies to tokens in Python data, as in files"
    FOLDER_OF_PARTS = 2, "a glob now takes the folders of parts that it matches"
    HUB_FOLDER = 2, "a hub folder now gives one split, without its README"
    USUAL_NAMES = 3, "`response_mask` and its like are now loss masks, and `label` is a class"
    CHATS = (
        3,
        "its chats are now rendered in full, with the loss on just what the assistant generates",
    )
    LATER_FIELDS = 3, "ShareGPT's and Alpaca's records in Python data are now tokenized"
    DOUBLED_TOKENS = 3, "a text's own start or end token is no longer doubled"
    ADDED_TOKENS = 3, "tokens that only tokenizer_config.json declares are no longer split"
    CLOSING_TOKEN = 3, "a truncated text now keeps the tokenizer's closing token"
    JSON_FEATURES = 3, "objects that Arrow keeps as JSON are now read as objects, not as text"

    def __init__(self, version: int, cause: str) -> None:
        self.version = version
        self.cause = cause


RULES_VERSION = max(correction.version for correction in Correction)


def causes_since(version: int, corrections: Iterable[Correction]) -> str:
    """Say what changed after a version of the rules; nothing if none of these did."""
    return "; ".join(sorted({each.cause for each in corrections if each.version > version}))
