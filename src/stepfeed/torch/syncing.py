"""When ranks average their gradients: once a step, and without waiting for unused parameters."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from stepfeed.torch.ranks import Ranks


def without_sync(ranks: Ranks, defer_fsdp_sync: bool) -> AbstractContextManager[Any]:
    """The context of every forward and backward pass but the step's last."""
    if ranks.ddp is not None and not ranks.ddp.static_graph:  # a static graph cannot defer
        return ranks.ddp.no_sync()
    if defer_fsdp_sync:
        return _fsdp_deferred(ranks.sharded)
    return nullcontext()


def with_sync(ranks: Ranks) -> AbstractContextManager[Any]:
    """The context of the step's last pass."""
    ddp = ranks.ddp
    if ddp is None or ddp.find_unused_parameters or ddp.static_graph:
        return nullcontext()
    return _unused_allowed(ddp, ranks)


@contextmanager
def _fsdp_deferred(sharded: list[Any]) -> Iterator[None]:
    for module in sharded:
        module.set_requires_gradient_sync(False, recurse=False)
    try:
        yield
    finally:
        for module in sharded:
            module.set_requires_gradient_sync(True, recurse=False)


@contextmanager
def _unused_allowed(ddp: DistributedDataParallel, ranks: Ranks) -> Iterator[None]:
    """Finish DDP's reduction, which waits for a gradient for every parameter.

    Which samples a rank's last micro-batch holds is our doing, so it is ours to cope when they
    leave a task's head unused.
    """
    weights = [weight for weight in ddp.parameters() if weight.requires_grad]
    reached: set[torch.Tensor] = set()
    with ExitStack() as hooks:
        for weight in weights:
            hooks.enter_context(weight.register_post_accumulate_grad_hook(reached.add))
        yield
    unused = torch.tensor([weight.grad is None for weight in weights], dtype=torch.uint8)
    if missed := [weight for weight in weights if weight not in reached]:
        torch.autograd.backward(missed, [torch.zeros_like(weight) for weight in missed])
    # As in one process, the optimizer must not decay or move a parameter that no rank used.
    for weight, everywhere in zip(weights, ranks.gather(unused).all(dim=0).tolist(), strict=True):
        if everywhere:
            weight.grad = None
