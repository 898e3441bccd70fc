"""Going on after a failure: `agree`, `heal`, and a default group that takes replacements."""

import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _world

from ringway.comm.group import Group
from ringway.comm.job import init
from ringway.torch import NAME, ddp, register
from ringway.torch.base import GroupBase
from ringway.torch.membership import Membership


def init_process_group(**settings: Any) -> Group:
    """Make the world of `ringway.init(**settings)` PyTorch's default group, and return it.

    It opens no store. A replacement waits here until the survivors call `heal`.
    """
    if dist.is_initialized():
        raise ValueError("PyTorch has a default process group already")
    if isinstance(timeout := settings.get("timeout"), timedelta):
        settings["timeout"] = timeout.total_seconds()
    register()
    world = init(**settings)
    _make_default(Membership.in_world(world, owns_job=False), NAME, None)
    return world


def agree(flag: object) -> bool:
    """Whether every rank's `flag` is true. All survivors get the same value, or the same error."""
    return _default_group("agree")._membership.group.agree(flag)


def heal() -> Group:
    """Replace the default group by one of the survivors and the waiting replacements.

    Every survivor must call it. All other groups are destroyed, and DDP must be wrapped again.
    Replacements are numbered last, so DDP's constructor copies a survivor's weights.
    It returns ringway's own view of the new group, which has `members` and `joined`.
    """
    old = _default_group("heal")
    backend, groups = dist.get_backend(), list(_world.pg_map)
    ours = [group for group in groups if isinstance(group, GroupBase)]
    for group in ours:
        group._abort_nccl()  # its shutdown would wait for the dead
    place = old._membership.heal([group._membership for group in ours if group is not old])
    ddp.retire_wrappers(groups)
    dist.destroy_process_group()
    hook = sys.excepthook
    _make_default(place, backend, old.bound_device_id)
    sys.excepthook = hook  # each start would add another "[rank0]: " to the lines of a traceback
    return place.group


def _default_group(call: str) -> GroupBase:
    group = dist.group.WORLD
    if not isinstance(group, GroupBase):
        found = "there is none" if group is None else f'its backend is "{dist.get_backend()}"'
        raise ValueError(
            f'ringway.torch.{call}() needs a default process group of the backend "{NAME}", '
            f"but {found}"
        )
    return group


def _make_default(place: Membership, backend: str, device: torch.device | None) -> None:
    dist.init_process_group(
        backend,
        timeout=place.timeout,
        world_size=place.group.size,
        rank=place.group.rank,
        store=place.store,
        pg_options=place,
        device_id=device,
    )
