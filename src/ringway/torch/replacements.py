"""Keeps a replacement from waiting for ranks that started long ago, and will not meet again."""

import os

from ringway import errors
from ringway.control import claims
from ringway.settings import INCARNATION_VARIABLE, SPARES_VARIABLE, variable


def refuse_lone_replacement() -> None:
    """After `ringway.init()` it is no longer alone, and may start anything with the others."""
    is_replacement = (
        SPARES_VARIABLE in os.environ and os.environ.get(INCARNATION_VARIABLE, "0") != "0"
    )
    if not is_replacement or claims.has_joined:
        return
    from ringway.comm.bootstrap.identity import agents_job

    rank, size = (int(os.environ.get(variable(name), -1)) for name in ("rank", "size"))
    if agents_job(rank, size):  # and not a worker that has inherited the variables
        raise errors.Error(
            f"this process replaces rank {rank}, and torch.distributed.init_process_group() cannot "
            "join a job that is running. Call ringway.torch.init_process_group() instead on every "
            "rank, or run without --restarts."
        )
