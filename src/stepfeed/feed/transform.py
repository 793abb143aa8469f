"""`Source.transform`: the user's function of a sample, which must keep what the plan counted."""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import copy
from typing import Any

import numpy as np

from stepfeed._samples import Samples
from stepfeed.collate.frames import Frame
from stepfeed.collate.tokens import TokenRow, ids_of, is_token_sample, length_of
from stepfeed.collate.twofold import TwoRows
from stepfeed.errors import DataError, SkipSample, failure
from stepfeed.feed.loader import Watcher, sample_seeds
from stepfeed.formats.sequences import has_parameter
from stepfeed.readers.fields import find_field
from stepfeed.sources.source import OpenSource
from stepfeed.stores.dataset import Skipped


class Transform:
    def __init__(self, source: OpenSource, function: Callable[..., Any], for_default: bool) -> None:
        """`for_default`: the results are for default collation, and not for the user's own."""
        self._function = function
        self._takes_seed = has_parameter(function, "seed")
        self._seed = source.recipe.seed
        self._dataset = source.dataset
        self._contents = source.contents
        self._is_joined = source.documents is not None
        spec = source.spec
        self._counts_labels = spec.targets is None
        given = {"size": spec.sizes, "targets": spec.targets, **(spec.extra_sizes or {})}
        self._measures: dict[str, Any] = {
            what: how for what, how in given.items() if callable(how) or isinstance(how, str)
        }
        self._for_default = for_default

    def apply(self, loaded: list[Any], samples: Samples, watch: Watcher | None) -> list[Any]:
        """Transform one source's samples, which are in the form that a user's collate gets."""
        results, source = [], int(samples.sources[0])
        columns = samples.rows.tolist(), samples.sizes.tolist(), sample_seeds(samples, self._seed)
        for sample, row, size, seed in zip(loaded, *columns, strict=True):
            if watch is not None:
                watch(source, row)
            is_skipped = isinstance(sample, Skipped)
            results.append(sample if is_skipped else self._apply(sample, row, size, seed))
        if watch is not None:
            watch(-1, -1)
        return results

    def _apply(self, sample: Any, row: int, size: int, seed: int) -> Any:
        try:
            result = self._function(_copied(sample), **{"seed": seed} if self._takes_seed else {})
        except SkipSample as skip:
            return Skipped(str(skip))
        except Exception as error:
            problem = failure(f"transforming {self._dataset.describe(row)}", error)
            problem.add_note("To go on without such a sample, raise stepfeed.SkipSample.")
            raise problem from error
        if result is None:
            raise self._refusal(row, "returned None", "return the sample")
        self._measure_again(sample, result, row)
        if isinstance(sample, Frame) and isinstance(result, Mapping):
            return self._as_frame(sample, result, row)
        if (before := self._tokens(sample, row, size)) is None:
            return result
        if self._for_default or is_token_sample(result) or isinstance(before, TwoRows):
            after = self._checked_tokens(before, result, row, size)
            if self._for_default:
                return _with_new_fields(after, sample, result)
        return result

    def _tokens(self, sample: Any, row: int, size: int) -> TokenRow | TwoRows | None:
        """Return a sample as default collation takes it, or None if it is not tokens."""
        if self._is_joined and isinstance(sample, Mapping):  # default collation makes its own
            sample = {name: value for name, value in sample.items() if name != "position_ids"}
        try:
            tokens = self._contents.collatable(sample, row, size)
        except DataError:
            if self._for_default:
                raise
            return None
        return tokens if isinstance(tokens, TokenRow | TwoRows) else None

    def _checked_tokens(self, before: TokenRow | TwoRows, result: Any, row: int, size: int) -> Any:
        if isinstance(before, TokenRow):
            if not is_token_sample(result):
                raise self._refusal(row, "returned no tokens", "return them, or give a `collate`")
            self._compare(row, "size", size, length_of(ids_of(result)))
        try:
            after = self._tokens(result, row, size)
        except (DataError, LookupError, TypeError) as error:
            if not self._for_default:  # a collate of the user's may take any form
                return None
            what = f"returned what default collation cannot take ({error})"
            raise self._refusal(row, what, "keep the sample's form, or give a `collate`") from error
        if isinstance(before, TwoRows) and isinstance(after, TwoRows):
            sizes = ([len(each.ids) for each in both.rows] for both in (before, after))
            self._compare(row, "sizes", *sizes)
        elif isinstance(before, TokenRow) and isinstance(after, TokenRow) and self._counts_labels:
            self._compare(row, "targets", before.targets, after.targets)
        return after

    def _measure_again(self, sample: Any, result: Any, row: int) -> None:
        """Check the recipe's own numbers, unless a field was decoded into what they never saw."""
        for what, how in self._measures.items() if _has_same_types(sample, result) else ():
            numbers = []
            with suppress(Exception):  # what it reads may be gone
                found = (how(x) if callable(how) else find_field(x, how) for x in (sample, result))
                numbers = [f"{float(number):.7g}" for number in found]
            if numbers:
                self._compare(row, what, *numbers)

    def _as_frame(self, sample: Frame, result: Mapping[str, Any], row: int) -> Frame:
        """Default collation knows a frame by its class, which `{**frame}` loses."""
        for name in filter(result.__contains__, ("atype", "coord")):
            self._compare(row, "atoms", len(sample[name]), len(result[name]))
        frame = Frame(result)
        frame.fields = sample.fields
        return frame

    def _compare(self, row: int, what: str, before: object, after: object) -> None:
        if before != after:
            raise self._refusal(
                row,
                f"changed its {what} from {before} to {after}, after the step was planned",
                "make that change in the data",
            )

    def _refusal(self, row: int, what: str, fix: str) -> DataError:
        return DataError(
            f"{self._dataset.describe(row)}: `transform` {what}: {fix}. To leave a sample out, "
            "raise stepfeed.SkipSample"
        )


def _copied(value: Any) -> Any:
    """Or a transform that works in place would change Python data for every later epoch."""
    if isinstance(value, dict):
        made = copy(value)
        made.update((name, _copied(part)) for name, part in value.items())
        return made
    if type(value) is tuple:
        return tuple(map(_copied, value))
    if type(value) is list:
        return list(value if value and np.isscalar(value[0]) else map(_copied, value))
    if isinstance(value, np.ndarray):
        return np.array(value)
    torch = sys.modules.get("torch")
    return value.clone() if torch and isinstance(value, torch.Tensor) else value


def _has_same_types(sample: Any, result: Any) -> bool:
    if isinstance(sample, Mapping) and isinstance(result, Mapping):
        return all(type(sample[name]) is type(result[name]) for name in sample if name in result)
    return type(sample) is type(result)


def _with_new_fields(tokens: TokenRow | TwoRows, sample: Any, result: Any) -> TokenRow | TwoRows:
    """Keep the fields that a transform added, which the source's `keep` cannot name."""
    if not isinstance(result, Mapping):
        return tokens
    known = {"input_ids", "labels", "attention_mask", *getattr(tokens, "per_token", ())}
    known.update(sample if isinstance(sample, Mapping) else ())
    added = {name: value for name, value in result.items() if name not in known}
    return tokens._replace(per_sample={**tokens.per_sample, **added})
