"""What the trainers share: a feed's steps kept in line with a trainer's own count of them."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from stepfeed.errors import SettingError, StateError
from stepfeed.feed.feed import Feed
from stepfeed.feed.step import Step
from stepfeed.torch.packing import kept_apart


class Run:
    """One pass over a feed, which ends after `max_steps` at the latest."""

    def __init__(self, feed: Feed, max_steps: int) -> None:
        """`max_steps` is the trainer's: negative if it was not given."""
        feed.seek(0)
        self.feed = feed
        self.done = 0
        self._max_steps = max_steps
        self._states = {0: feed.state_dict()}

    def resume(self, done: int, state: dict[str, Any] | None, reset: Collection[str]) -> None:
        """Go to where a checkpoint stood after `done` steps."""
        if state is None:
            raise StateError(
                f"the checkpoint at step {done:,} holds no state of a feed: resume from a whole "
                "checkpoint of a stepfeed run, or load only its weights and start a new run"
            )
        self.feed.load_state_dict(state, reset=reset)
        self.done, self._states = done, {done: self.feed.state_dict()}

    def state_after(self, done: int) -> dict[str, Any]:
        """A checkpoint taken in the middle of a step needs the state from before that step."""
        if done not in self._states:
            raise StateError(
                f"the trainer counts {done:,} steps, and the feed {self.done:,}: "
                "step one optimizer, once a step"
            )
        return self._states[done]

    def __len__(self) -> int:
        try:
            total = len(self.feed)
        except TypeError:
            if self._max_steps >= 0:
                return self._max_steps
            raise SettingError(
                "the trainer needs the run's length, and this feed's cannot be known: "
                "give the recipe `steps`, or the trainer `max_steps`"
            ) from None
        if self._max_steps > total:
            raise SettingError(
                f"max_steps is {self._max_steps:,}, but the recipe ends after {total:,} steps: "
                "leave max_steps out, and set the run's length in the recipe"
            )
        return total if self._max_steps < 0 else self._max_steps

    def __iter__(self) -> Iterator[Step]:
        steps, total = iter(self.feed), len(self)
        while self.done < total and (step := next(steps, None)) is not None:
            if step.index != self.done:
                raise StateError(
                    f"the trainer is at step {self.done:,}, and the feed at {step.index:,}: "
                    "let nothing else iterate over the feed or move it during training"
                )
            self._states = {self.done: self._states[self.done], self.done + 1: step.state}
            self.done += 1
            yield step


def packing_context(model: nn.Module, feed: Feed, check: bool) -> AbstractContextManager[None]:
    """A trainer checks its model whatever the loss function, which `accumulate` does not."""
    return kept_apart(model) if check and feed.layout.packed else nullcontext()
