"""The variables that a job's ranks share, whoever starts it."""

import socket
from collections.abc import Mapping
from contextlib import suppress

from ringway import settings

_LOOPBACK = "127.0.0.1"
# Whoever starts a job may itself be a rank.
_OF_ANOTHER_JOB = (
    settings.JOINED_VARIABLE,
    settings.GPUS_VARIABLE,
    settings.SPARES_VARIABLE,
    settings.NODE_VARIABLE,
    settings.variable("rank"),
    settings.variable("size"),
)


def inherit(
    environ: Mapping[str, str], env: Mapping[str, str], *, here: bool = True
) -> dict[str, str]:
    """`environ` less another job's, and then `env`. MASTER_PORT is there if the user chose one.

    So is MASTER_ADDR, unless all ranks are `here`, on this machine.
    """
    variables = {"PYTHONUNBUFFERED": "1", **environ, **env}
    for name in _OF_ANOTHER_JOB:
        variables.pop(name, None)
    if settings.JOB_VARIABLE in environ:
        moves = settings.NODE_VARIABLE in environ or not here
        for name in ("MASTER_PORT", *(("MASTER_ADDR", "GROUP_RANK") if moves else ())):
            if name not in env:
                variables.pop(name, None)
    return {"MASTER_ADDR": _LOOPBACK} | variables if here else variables


def free_port(address: str = _LOOPBACK) -> int | None:
    """Where `torch.distributed.init_process_group` is to meet. Rank 0 opens the port, if asked."""
    # ringway itself needs no network, so a host without one is no reason to stop.
    with suppress(OSError), socket.socket() as probe:
        probe.bind((address, 0))
        return int(probe.getsockname()[1])
    return None
