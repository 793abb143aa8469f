"""FSDP2 when ranks use different parameters, as with a head for each task.

FSDP joins the gradients that a rank has into one buffer and reduces it by position, so by default
one rank's head would be averaged with another rank's other head.
"""

import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from stepfeed.errors import SettingError
from stepfeed.torch.ranks import Ranks, parameter_groups


@contextmanager
def unused_parameters_allowed(ranks: Ranks) -> Iterator[Callable[[], None]]:
    """The context of a whole step. Call what it yields before each backward pass."""
    groups = list(parameter_groups(ranks.sharded))
    if not groups or ranks.size == 1:
        yield lambda: None
        return
    with ExitStack() as stack:
        for group in groups:
            if hasattr(group, "reduce_scatter_unused_params"):
                before = group.reduce_scatter_unused_params
                stack.callback(setattr, group, "reduce_scatter_unused_params", before)
                group.reduce_scatter_unused_params = True
        usage = _Usage(ranks, groups, stack)
        yield usage.before_backward
    usage.settle()


class _Usage:
    """Which parameters got a gradient on this rank."""

    def __init__(self, ranks: Ranks, groups: list[Any], hooks: ExitStack) -> None:
        self._ranks = ranks
        self._groups = groups
        self._hooks = hooks
        self._weights = [weight for group in groups for weight in group.fsdp_params]
        self._had_gradient = [weight.sharded_param.grad is not None for weight in self._weights]
        self._watched: dict[Any, torch.Tensor] = {}  # each weight's unsharded parameter
        self._reached: list[set[torch.Tensor]] = []  # in each pass

    def before_backward(self) -> None:
        self._refuse_different_modules()
        self._reached.append(set())
        for weight in self._weights:
            whole = getattr(weight, "_unsharded_param", None)  # made by its first forward pass
            if whole is not None and whole.requires_grad and weight not in self._watched:
                self._watched[weight] = whole
                self._hooks.enter_context(whole.register_post_accumulate_grad_hook(self._note))
        for group in self._groups:
            self._match_deferred_gradients(group)

    def _refuse_different_modules(self) -> None:
        """Their weights were gathered into each other, and the backward pass might hang."""
        calls = _checksum([group._post_forward_indices for group in self._groups])
        if (self._ranks.gather(torch.tensor([calls])) != calls).any():
            raise SettingError(
                "the ranks ran different modules that each have a fully_shard of their own, so "
                "FSDP mixed up their weights: leave a module that only some samples use, such as "
                "a task's head, to the fully_shard of its parent"
            )

    def _note(self, whole: torch.Tensor) -> None:
        self._reached[-1].add(whole)

    def _match_deferred_gradients(self, group: Any) -> None:
        """Mixed precision defers gradients in a wider type, and a reduction takes only one type."""
        deferred = [weight.unsharded_accumulated_grad for weight in group.fsdp_params]
        if (dtype := next((each.dtype for each in deferred if each is not None), None)) is None:
            return
        for weight, gradient in zip(group.fsdp_params, deferred, strict=True):
            if gradient is None and (whole := self._watched.get(weight)) is not None:
                weight.unsharded_accumulated_grad = torch.zeros_like(whole, dtype=dtype)

    def settle(self) -> None:
        """Refuse a step that FSDP cannot have got right. Every rank must call this."""
        used = [[self._watched.get(w) in each for w in self._weights] for each in self._reached]
        row = [_checksum(used), *map(any, zip(*used, strict=True))]
        table = self._ranks.gather(torch.tensor(row))
        same_use = (table[:, 0] == row[0]).all()
        if not same_use and not hasattr(self._groups[0], "reduce_scatter_unused_params"):
            raise SettingError(
                f"the ranks used different parameters, whose gradients FSDP mixes up in torch "
                f"{torch.__version__}: upgrade to torch 2.13, or use DistributedDataParallel"
            )
        # As in one process, the optimizer must not decay or move a parameter that no rank used.
        anywhere = table[:, 1:].any(dim=0).tolist()
        for weight, had, is_used in zip(self._weights, self._had_gradient, anywhere, strict=True):
            if not (had or is_used):
                weight.sharded_param.grad = None


def _checksum(lists: list[Any]) -> int:
    return zlib.crc32(repr(lists).encode())
