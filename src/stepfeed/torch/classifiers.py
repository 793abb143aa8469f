"""What goes wrong between a Hugging Face classifier and its batch."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from stepfeed.errors import SettingError
from stepfeed.torch.models import unwrap


def check_padding(model: nn.Module, data: Any) -> None:
    """A decoder scores a text at its last token that is not `pad_token_id`, whatever the mask."""
    inner: Any = unwrap(model)
    if not (hasattr(inner, "score") and _has(data, "input_ids", "attention_mask")):
        return
    if (own := getattr(getattr(inner, "config", None), "pad_token_id", None)) is None:
        return  # transformers refuses a batch of several texts
    padding = data["input_ids"][:, -1][data["attention_mask"][:, -1] == 0]
    if (padding != own).any():
        warnings.warn(
            f"{type(inner).__name__} finds a text's end by its pad_token_id, {own}, but the batch "
            f"is padded with {int(padding[0])}, so it scores padding and the loss depends on the "
            f"Layout: set model.config.pad_token_id = {int(padding[0])}",
            stacklevel=4,
        )


@contextmanager
def packing_explained(data: Any) -> Iterator[None]:
    """Classes may be packed for a model that pools each segment, so only a failure is explained."""
    try:
        yield
    except (KeyError, ValueError) as error:
        is_per_row = error.args == ("attention_mask",) or "batch_size" in str(error)
        if not (is_per_row and _has(data, "cu_seq_lens_q", "labels") and data["labels"].ndim == 1):
            raise
        raise SettingError(
            f"the loss function failed on packed classes ({error!r:.120}). A packed row holds "
            "several texts and has no attention_mask, and a classifier gives one result a row: "
            "use a Layout without packed=True"
        ) from error


def _has(data: Any, *names: str) -> bool:
    return isinstance(data, Mapping) and all(hasattr(data.get(name), "ndim") for name in names)
