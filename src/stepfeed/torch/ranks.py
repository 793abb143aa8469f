"""The data-parallel ranks that a model's gradients are averaged over."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from stepfeed.errors import SettingError
from stepfeed.torch.models import sharded_modules, wrappers

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    Group = dist.ProcessGroup | DeviceMesh

if dist.is_available():
    # The first optimizer would import this, and its default arguments would then hold the default
    # group for good: gloo's threads would outlive `destroy_process_group`, and can abort the exit.
    import torch.distributed.nn


class Ranks:
    """How a model is spread over data-parallel ranks, and the way to talk between them."""

    def __init__(self, model: nn.Module, group: Group | None = None) -> None:
        if not isinstance(model, nn.Module):
            raise SettingError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        self.ddp = next(
            (layer for layer in wrappers(model) if isinstance(layer, DistributedDataParallel)), None
        )
        self.sharded = sharded_modules(model)
        self.device = next((weight.device for weight in model.parameters()), torch.device("cpu"))
        self.groups: list[dist.ProcessGroup] = []  # two under hybrid sharding, outer first
        divisor = None
        if self.ddp is not None:
            self.groups = [self.ddp.process_group]
        elif shards := next(parameter_groups(self.sharded), None):
            mesh = shards.mesh_info
            dims = (mesh.replicate_mesh_dim, mesh.shard_mesh_dim)
            self.groups = [mesh.mesh.get_group(dim) for dim in dims if dim is not None]
            self.device = shards.device  # the parameters may be offloaded
            divisor = getattr(shards, "gradient_divide_factor", None)
        elif group is not None:
            self.groups = (
                [group] if isinstance(group, dist.ProcessGroup) else group.get_all_groups()
            )

        self.size = math.prod(group.size() for group in self.groups)
        self.rank = 0
        for inner in self.groups:
            self.rank = self.rank * inner.size() + inner.rank()
        self.gradient_divisor: float = divisor or self.size

    def gather(self, row: torch.Tensor) -> torch.Tensor:
        """Stack every rank's `row`, in rank order, on the CPU."""
        if self.size == 1:
            return row[None].cpu()
        table = row.to(self.device)
        for group in reversed(self.groups):
            parts = [torch.empty_like(table) for _ in range(group.size())]
            dist.all_gather(parts, table, group=group)
            table = torch.stack(parts)
        return table.cpu().reshape(self.size, *row.shape)

    def gather_objects(self, item: Any) -> list[Any]:
        """List every rank's `item`, in rank order."""
        items = [item]
        for group in reversed(self.groups):
            parts: list[Any] = [None] * group.size()
            with self._as_current_device():  # which is where NCCL puts objects
                dist.all_gather_object(parts, items, group=group)
            items = [item for part in parts for item in part]
        return items

    def _as_current_device(self) -> AbstractContextManager[Any]:
        index = self.device.index
        return nullcontext() if index is None else torch.accelerator.device_index(index)


def parameter_groups(sharded: list[Any]) -> Iterator[Any]:
    """Yield FSDP's groups of parameters: it has no public way to ask for its mesh."""
    for module in sharded:
        state = module._get_fsdp_state()
        if hasattr(state, "_fsdp_param_groups"):
            yield from state._fsdp_param_groups
        elif state._fsdp_param_group:  # older releases hold one
            yield state._fsdp_param_group
