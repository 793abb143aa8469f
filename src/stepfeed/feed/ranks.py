"""Which data-parallel rank this process is, and of how many."""

import os
import sys
from numbers import Integral
from typing import Any

from stepfeed._limits import checked_ranks
from stepfeed.errors import SettingError

# What torchrun and its kin, Open MPI, MPICH and srun set.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def check_ranks(rank: int | None, size: int | None) -> None:
    for name, value, least in (("dp_rank", rank, 0), ("dp_size", size, 1)):
        whole = isinstance(value, Integral) and not isinstance(value, bool)
        if value is not None and not (whole and value >= least):
            raise SettingError(f"{name} must be a whole number of at least {least}, not {value!r}")
    checked_ranks(size or 1)
    if rank is not None and size is not None and rank >= size:
        raise SettingError(f"dp_rank is {rank}, but dp_size {size} has ranks 0 to {size - 1}")


def resolve_ranks(rank: int | None, size: int | None, group: Any) -> tuple[int, int]:
    """Return the rank and size: as given, or from torch.distributed, or from the launcher."""
    if rank is None and size == 1:
        return 0, 1
    if rank is None or size is None:
        found_rank, found_size = _from_torch(group) or _from_launcher() or (0, 1)
        if rank is None and size not in (None, found_size):
            raise SettingError(
                f"dp_size is {size}, but this process is one of {found_size}: give dp_rank too"
            )
        rank, size = found_rank if rank is None else rank, found_size
        check_ranks(rank, size)
    return int(rank), int(size)


def _from_torch(group: Any) -> tuple[int, int] | None:
    distributed: Any = sys.modules.get("torch.distributed")  # never imported for the asking
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        if group is not None:
            raise SettingError("group was given, but torch.distributed is not initialized")
        return None
    if hasattr(group, "get_group"):  # one dimension of a device mesh
        group = group.get_group()
    if (rank := distributed.get_rank(group)) < 0:
        raise SettingError("this process is not in `group`: pass its own data-parallel group")
    return rank, distributed.get_world_size(group)


def _from_launcher() -> tuple[int, int] | None:
    for rank_name, size_name in _LAUNCHERS:
        rank, size = os.environ.get(rank_name), os.environ.get(size_name)
        if rank and size:
            if not (rank.isdecimal() and size.isdecimal()):
                raise SettingError(
                    f"{rank_name}={rank!r} and {size_name}={size!r} are not both whole numbers: "
                    "mend them, or pass dp_rank and dp_size"
                )
            return int(rank), int(size)
    if os.environ.get("WORLD_SIZE", "1") not in ("", "1"):
        raise SettingError(
            "WORLD_SIZE is set, but not RANK: initialize torch.distributed before the first step, "
            "or pass dp_rank and dp_size"
        )
    return None
