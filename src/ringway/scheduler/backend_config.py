"""Where a queue's workers come from. It is on record, so that a new server finds the same ones."""

import os
from collections.abc import Mapping
from fnmatch import fnmatchcase

import msgspec

from ringway.scheduler.records import QueueError
from ringway.scheduler.state_dir import StateDir, explained

LOCAL = "local"  # the engine that is none, and the name of its one worker
ENGINES = (LOCAL, "slurm", "ray")
DEFAULT_GROUP = "default"

Groups = dict[str, tuple[str, ...]]  # shell patterns for the names of each one's workers


class BackendConfig(msgspec.Struct, frozen=True):
    name: str = LOCAL
    environment: dict[bytes, bytes] = {}  # of the `server start` that chose it
    secret: bytes = b""
    lease: float = 0.0  # seconds for which a node runs jobs without word from the server
    groups: Groups = {}

    @property
    def may_grow(self) -> bool:
        return self.name == "ray"

    def group_of(self, worker: str) -> str:
        for group, patterns in self.groups.items():
            if any(fnmatchcase(worker, pattern) for pattern in patterns):
                return group
        return DEFAULT_GROUP


def cluster_of(name: str, environ: Mapping[str, str]) -> str:
    """What tells one cluster of that engine from another."""
    if name == "slurm":
        return f"job {environ.get('SLURM_JOB_ID', 'unknown')}"
    return environ.get("RAY_ADDRESS") or "auto" if name == "ray" else ""


def chosen(name: str, before: BackendConfig) -> BackendConfig:
    """As this process's environment has it."""
    if name == LOCAL:  # the lease still holds for what ran on the nodes
        return msgspec.structs.replace(before, name=name, environment={})
    from ringway import settings

    try:
        lease = settings.node_timeout(settings.load({}).heartbeat_timeout)
    except ValueError as error:
        raise QueueError(str(error)) from None
    return BackendConfig(
        name, dict(os.environb), before.secret or os.urandom(32), lease, before.groups
    )


def load(home: StateDir) -> BackendConfig:
    with explained("cannot read the queue's engine"):
        try:
            return msgspec.msgpack.decode(home.engine.read_bytes(), type=BackendConfig)
        except FileNotFoundError:
            return BackendConfig()
        except msgspec.DecodeError:
            raise QueueError(
                f"{home.engine} is damaged; delete it, and give `server start` its --engine again"
            ) from None


def save(home: StateDir, engine: BackendConfig) -> None:
    draft = home.engine.with_suffix(".new")
    with explained("cannot record the queue's engine"):
        with draft.open("wb") as file:
            file.write(msgspec.msgpack.encode(engine))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(home.engine)
