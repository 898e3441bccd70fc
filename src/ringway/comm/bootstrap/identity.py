"""Which rank of which job this process is, by its settings and its launcher's variables."""

import os
import warnings
from collections.abc import Collection, Mapping
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

from ringway.comm.bootstrap import ancestry, children, detection
from ringway.comm.bootstrap.agent_endpoint import AgentEndpoint
from ringway.comm.bootstrap.detection import HOW_TO_RUN_ALONE, Launched
from ringway.comm.bootstrap.endpoints import Connector, TcpEndpoint, UnixEndpoint
from ringway.control import auth, claims
from ringway.control.launchers import RINGWAY, SRUN, TORCH_ENV, TORCHRUN, WITH_RENDEZVOUS
from ringway.settings import JOB_VARIABLE, NODE_VARIABLE, Settings

if TYPE_CHECKING:
    from ringway.comm.bootstrap.store import Store

_Numbers = tuple[int, int]  # a rank and a size


class Identity(NamedTuple):
    rank: int
    size: int
    endpoint: Connector | None = None  # where the ranks meet; a world of one needs none
    job: str = ""  # the name under which `ringway run` keeps the job
    place: str = ""  # a name for this rank of this job, if its launcher has named the job


ALONE = Identity(0, 1)


def identify(settings: Settings, arguments: Collection[str]) -> Identity:
    """`arguments` are the settings that were given to `init`, and so cannot be inherited."""
    job = os.environ.get(JOB_VARIABLE, "")
    if _asks_to_be_alone(settings, arguments, job):
        return ALONE
    launched = detection.detect()
    if launched and launched.by is RINGWAY:
        return _by_agent(launched, job, settings, arguments)
    # If `ringway run` has started another launcher, RINGWAY_RANK is that launcher's own rank.
    is_outdated = launched and job and "rank" not in arguments
    numbers = None if is_outdated else _numbers(settings)
    if settings.address:
        return _by_address(settings, arguments, numbers, launched)
    if launched:
        return _by_launcher(launched, settings, numbers)
    if numbers and numbers[1] > 1:
        raise ValueError(
            f"size={settings.size} is set, but no launcher and no address; "
            "use `ringway run -n N`, or set address to a host:port of rank 0"
        )
    return ALONE


def agents_job(rank: int, size: int) -> str:
    """The job's name, if `ringway run` started this process as that rank of that many."""
    job, launched = os.environ.get(JOB_VARIABLE, ""), detection.read(RINGWAY)
    is_given = job and (launched.rank, launched.size) == (rank, size)
    return job if is_given and not children.is_child({JOB_VARIABLE: job}) else ""


def by_store(store: "Store", rank: int, size: int, settings: Settings) -> Identity:
    if not 0 <= rank < size:
        raise ValueError(f"rank={rank} is not in a job of size={size}")
    if size == 1:
        return ALONE
    from ringway.comm.bootstrap.store import arrange

    return Identity(rank, size, arrange(store, rank, size, settings))


def _asks_to_be_alone(settings: Settings, arguments: Collection[str], job: str) -> bool:
    if settings.size != 1 or (settings.rank and ("rank" in arguments or not job)):
        return False
    # `ringway run -n 1` sets RINGWAY_SIZE=1 too, for a process that may be another launcher.
    return not job or "size" in arguments or bool(settings.rank) or _agent_has_several(job)


def _agent_has_several(job: str) -> bool:
    """Whether `ringway run` has started more than one rank, by what it told the first process."""
    local_size = "1"
    for pid in chain([os.getpid()], ancestry.ancestors()):
        if (variables := ancestry.inherited_variables(pid)).get(JOB_VARIABLE) != job:
            break
        local_size = variables.get("LOCAL_WORLD_SIZE", "1")
    return local_size != "1" or NODE_VARIABLE in os.environ


def _numbers(settings: Settings) -> _Numbers | None:
    if settings.rank is None and settings.size is None:
        return None
    if settings.rank is None or settings.size is None:
        raise ValueError("the settings rank and size go together, but only one of them is set")
    if settings.rank >= settings.size:
        raise ValueError(f"rank={settings.rank} is not below size={settings.size}")
    return settings.rank, settings.size


def _by_agent(
    launched: Launched, job: str, settings: Settings, arguments: Collection[str]
) -> Identity:
    numbers = _numbers(settings)
    if "address" in arguments:
        return _by_address(settings, arguments, numbers, launched)
    place = {JOB_VARIABLE: job}  # whatever numbers a child has, it is no rank of that job
    if not numbers or children.is_child(place):
        if settings.address:
            return _by_address(settings, arguments, numbers, launched)
        if numbers and numbers[1] > 1:
            children.stay_out(place)
        return ALONE
    # An address in the variables of a launched rank was meant for whatever started the launcher.
    endpoint = AgentEndpoint(job, settings) if NODE_VARIABLE in os.environ else UnixEndpoint(job)
    return Identity(*numbers, endpoint, job, f"{job} {numbers[0]}")


def _by_address(
    settings: Settings,
    arguments: Collection[str],
    numbers: _Numbers | None,
    launched: Launched | None,
) -> Identity:
    assert settings.address is not None
    rank_variable = launched.by.rank if launched and not numbers else RINGWAY.rank
    size = numbers[1] if numbers else launched and launched.size
    if size == 1 or _has_inherited(str(settings.address), rank_variable, arguments):
        return ALONE
    if numbers:
        rank, size = numbers
    elif launched:
        rank, size = launched.numbers()
    else:
        raise ValueError(f"address={settings.address} is set, but not the settings rank and size")
    return Identity(rank, size, TcpEndpoint(settings.address, auth.find_secret(settings.token)))


def _has_inherited(address: str, rank_variable: str, arguments: Collection[str]) -> bool:
    """Whether the place at that address is not this process's, but an ancestor's."""
    if ancestry.is_importing_main():
        return True
    if "rank" in arguments and "address" in arguments:
        return False
    if (claim := claims.ancestors_claim) and claim.joined:
        return claim.covers({claims.ADDRESS: address})
    if "rank" in arguments:
        return False
    names = [rank_variable] if "address" in arguments else [rank_variable, claims.ADDRESS]
    return _stays_out({name: os.environ.get(name, "") for name in names})


def _stays_out(place: Mapping[str, str]) -> bool:
    if is_child := children.is_child(place):
        children.stay_out(place)
    return is_child


def _by_launcher(launched: Launched, settings: Settings, numbers: _Numbers | None) -> Identity:
    is_single = launched.size == 1 and not launched.rank and not numbers
    if is_single or _stays_out(launched.place()):
        return ALONE
    by = launched.by
    if launched.may_be_alone() and by not in WITH_RENDEZVOUS and not numbers:
        warnings.warn(
            f"ringway: this process is a world of one, since the variables of {by.launcher} do not "
            f"say how many it has started ({launched.variables()}). If there are several, set "
            "RINGWAY_RANK, RINGWAY_SIZE and RINGWAY_ADDRESS. If not, set RINGWAY_SIZE=1",
            RuntimeWarning,
            stacklevel=4,
        )
        return ALONE
    rank, size = launched.numbers()
    if numbers not in (None, (rank, size)):
        raise ValueError(
            f"{by.launcher} started this process as rank {rank} of {size}, but the settings say "
            f"rank={settings.rank} and size={settings.size}; unset them, or set address too"
        )
    if by is SRUN:
        from ringway.comm.bootstrap import slurm, srun

        step = slurm.read_step(os.environ)
        return Identity(
            rank, size, srun.SlurmEndpoint(step, settings.token), place=f"{step.name} {rank}"
        )
    if by in WITH_RENDEZVOUS and launched.local_size == size:
        name = launched.job()
        return Identity(rank, size, UnixEndpoint(name), place=f"{name} {rank}")
    if by is TORCHRUN:
        return by_store(_torchrun_store(), rank, size, settings)
    if detection.read(TORCH_ENV)[1:3] == (rank, size):
        from ringway.comm.bootstrap import master

        return Identity(rank, size, master.find(rank, size, settings.token))
    where = "on several hosts" if by in WITH_RENDEZVOUS else f"({launched.variables()})"
    raise ValueError(
        f"{by.launcher} has started this process as rank {rank} of {size} {where}; set address, "
        f"or RINGWAY_ADDRESS, to a host:port of rank 0. {HOW_TO_RUN_ALONE}"
    )


def _torchrun_store() -> "Store":
    from torch.distributed.rendezvous import rendezvous

    store: Store = next(rendezvous("env://"))[0]
    return store
