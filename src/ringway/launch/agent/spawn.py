"""Starts one rank, with its variables, cores and streams. Every rank of every job starts here."""

import errno
import os
import subprocess
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ringway.launch.messages import STDERR, STDOUT, RankRange

_RANK_VARIABLES = (b"RINGWAY_RANK", b"RANK")
_SIZE_VARIABLES = (b"RINGWAY_SIZE", b"WORLD_SIZE")
_NODE_VARIABLES = (b"RINGWAY_NODE", b"GROUP_RANK")
_THREAD_VARIABLES = (
    b"OMP_NUM_THREADS",
    b"MKL_NUM_THREADS",
    b"OPENBLAS_NUM_THREADS",
    b"GOTO_NUM_THREADS",
    b"BLIS_NUM_THREADS",
)

_HINTS: dict[int | None, str] = {
    errno.EAGAIN: "raise the limit on processes (ulimit -u, or the cgroup's pids.max)",
    errno.EMFILE: "raise the limit on open files (ulimit -n)",
    errno.ENOENT: "check the interpreter that its #! line names",
    errno.ENOEXEC: "a script needs a #! line",
}


class SpawnError(Exception):
    """The message says why, for the user."""


def rank_variables(
    environment: Mapping[bytes, bytes],
    rank: int,
    size: int,
    threads: int,
    share: RankRange | None = None,
) -> dict[bytes, bytes]:
    """With no `share`, all ranks are on this node."""
    share = share or RankRange(0, 0, size)
    variables = dict(environment)
    variables[b"LOCAL_RANK"] = b"%d" % (rank - share.first)
    variables[b"LOCAL_WORLD_SIZE"] = b"%d" % share.count
    if share.count < size:
        variables |= dict.fromkeys(_NODE_VARIABLES, b"%d" % share.node)
    variables |= dict.fromkeys(_RANK_VARIABLES, b"%d" % rank)
    variables |= dict.fromkeys(_SIZE_VARIABLES, b"%d" % size)
    if not any(map(variables.get, _THREAD_VARIABLES)):
        variables[b"OMP_NUM_THREADS"] = b"%d" % threads
    return variables


def gpu_variables(hands: Sequence[Sequence[str]], local_rank: int) -> dict[bytes, bytes]:
    """Every rank sees all of the job's cards, since NCCL's peer access needs that.

    The ranks' first cards come first, so that a rank's is "cuda:LOCAL_RANK". If some ranks share a
    card and others do not, that cannot hold, since CUDA refuses a list that names a card twice.
    """
    visible = list(dict.fromkeys(uuid for turn in zip(*hands, strict=True) for uuid in turn))
    return {
        b"CUDA_VISIBLE_DEVICES": ",".join(visible).encode(),
        b"RINGWAY_GPUS": b",".join(b"%d" % visible.index(uuid) for uuid in hands[local_rank]),
    }


def spawn(
    command: Sequence[bytes],
    variables: Mapping[bytes, bytes],
    rank: int,
    *,
    cpus: Collection[int],
    stdin: int | None,
    open_stream: Callable[[int], int],
    folder: bytes | None = None,
    umask: int = -1,
    prepare: Callable[[], None] | None = None,
) -> subprocess.Popen[bytes]:
    """`open_stream` gives a descriptor for STDOUT or STDERR, which is closed here.

    `prepare` runs in the new process. It costs a fork in place of a vfork, and is safe only in an
    agent with one thread.
    """
    streams: list[int] = []
    usual = os.sched_getaffinity(0)
    try:
        streams += map(open_stream, (STDOUT, STDERR))
        _bind(cpus)  # the rank inherits this thread's, so it never sees another mask
        return subprocess.Popen(
            command,
            env=variables,
            cwd=folder,
            umask=umask,
            stdin=stdin,
            stdout=streams[0],
            stderr=streams[1],
            process_group=0,  # so that a signal reaches its children too, as from a shell
            preexec_fn=prepare,
        )
    except (OSError, ValueError) as error:
        program = command[0].decode(errors="replace")
        why = _why(error, command[0], variables, folder)
        raise SpawnError(f"cannot start {program} as rank {rank}: {why}") from None
    finally:
        _bind(usual if cpus else ())
        for descriptor in streams:
            os.close(descriptor)


def _bind(cpus: Collection[int]) -> None:
    if cpus:
        with suppress(OSError):  # a sandbox may forbid it, and unbound is only slower
            os.sched_setaffinity(0, cpus)


def _why(
    error: Exception, program: bytes, variables: Mapping[bytes, bytes], folder: bytes | None
) -> str:
    if not isinstance(error, OSError):
        return str(error)
    if folder is not None and not os.access(folder + b"/.", os.X_OK):
        return f"cannot enter the folder {folder.decode(errors='replace')}: {error.strerror}"
    if error.errno == errno.ENOENT:
        here = Path(os.fsdecode(folder or b"."))
        path = "." if b"/" in program else os.fsdecode(variables.get(b"PATH", os.defpath))
        places = path.split(":")
        if not any(os.access(here / place / os.fsdecode(program), os.F_OK) for place in places):
            return "there is no such program"
    return f"{error.strerror}" + (f"; {_HINTS[error.errno]}" if error.errno in _HINTS else "")
