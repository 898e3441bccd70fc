"""The backend driver for Ray: it is a driver of the user's cluster, and an actor runs each node shim."""

import importlib.util
import logging
import os
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from ringway.errors import summarize
from ringway.launch.backends import following
from ringway.launch.backends.driver import BackendDriver, serve, shim_arguments
from ringway.launch.backends.messages import BackendError, Gang, spread
from ringway.launch.backends.nodes import NodeRecord

Resources = Mapping[str, float]

# In seconds:
_CONNECT_PATIENCE = 5.0
_ATTACH_PATIENCE = 40.0  # Ray itself would try for many minutes
_QUIET_WAIT = 2.0  # for resources, before the user is told
_CENSUS_INTERVAL = 0.5

_NO_ROOM = ("NO_RESOURCES", "INFEASIBLE")  # in other states of a placement group, Ray is only slow


def bundle(gang: Gang, ranks: int) -> dict[str, float]:
    wanted = {"CPU": ranks, "GPU": ranks * gang.gpus_per_rank}
    return {name: amount for name, amount in wanted.items() if amount}


def fit(gang: Gang, nodes: Sequence[Resources]) -> list[int] | None:
    """The ranks of each node, on as few as will do. None if these nodes can never hold the gang."""
    each = bundle(gang, 1).items()
    room = [min(node.get(name, 0) // amount for name, amount in each) for node in nodes]
    room.sort(reverse=True)
    for count in [gang.nodes] if gang.nodes else range(1, min(gang.ranks, len(room)) + 1):
        shares = spread(gang.ranks, count)
        if count <= len(room) and all(share <= room[n] for n, share in enumerate(shares)):
            return shares
    return None


def describe(resources: Resources) -> str:
    counts = ((resources.get(name, 0), name) for name in ("CPU", "GPU"))
    return " and ".join(f"{n:g} {name}{'s' * (n != 1)}" for n, name in counts if n) or "no CPU"


def _runner() -> type:
    class Runner:
        """It travels by value and uses nothing of ringway, which its node may lack."""

        def run(self, arguments: list[str], ticket: bytes, cpus: int) -> tuple[int, str]:
            import os
            import subprocess
            import sys

            env = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_worker", "SLURM"))}
            if env.get("OMP_NUM_THREADS") == str(max(cpus, 1)):  # Ray's, not the site's
                del env["OMP_NUM_THREADS"]
            command = [sys.executable, *arguments]
            done = subprocess.run(
                command, input=ticket, capture_output=True, env=env, start_new_session=True
            )
            return done.returncode, done.stderr.decode(errors="replace")

    return Runner


class Cluster:
    """The user's, as a driver sees it."""

    def __init__(self, driver: BackendDriver) -> None:
        self.driver = driver
        self.ray = _attach(driver)
        self.address: str = self.ray.util.get_node_ip_address()
        self.runner = self.ray.remote(_runner())
        self._nodes: dict[str, Any] = {}
        self._counted = -_CENSUS_INTERVAL

    def nodes(self) -> dict[str, Any]:
        """Those that are alive, by id."""
        if time.monotonic() - self._counted >= _CENSUS_INTERVAL:
            self._nodes = {node["NodeID"]: node for node in self.ray.nodes() if node["Alive"]}
            self._counted = time.monotonic()
        return self._nodes

    def recount(self) -> None:
        self._counted = -_CENSUS_INTERVAL

    def can_grow(self) -> bool:
        """Whether an autoscaler may add nodes. Ray has no public call for it: in doubt, yes."""
        with suppress(Exception):
            config = self.ray._private.state.state.get_cluster_config()
            return bool(config and config.node_group_configs)
        return True


class Actor:
    """One node shim."""

    def __init__(
        self, cluster: Cluster, node: str, seat: NodeRecord, resources: Resources, strategy: object
    ) -> None:
        self._cluster = cluster
        self._node = node
        self._name = cluster.nodes().get(node, {}).get("NodeManagerHostname", "a node")
        self._seat = seat
        # A worker lowers its own priority as it starts, and only root could raise it again.
        env = {"RAY_worker_niceness": "0"}
        if not resources:  # then Ray could hide the node's GPUs
            env["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = "1"
        cpus = resources.get("CPU", 0)
        self._actor = cluster.runner.options(
            num_cpus=cpus,
            num_gpus=resources.get("GPU", 0),
            scheduling_strategy=strategy,
            runtime_env={"env_vars": env},
        ).remote()
        ticket = cluster.driver.ticket(seat, cluster.address)
        self._result = self._actor.run.remote(shim_arguments(), ticket, cpus)
        self._over = False

    def is_over(self) -> bool:
        if not self._over and (reason := self._ending()) is not None:
            self._cluster.driver.ended(self._seat, self._name, reason)
            self._over = True
        return self._over

    def close(self) -> None:
        self._cluster.ray.kill(self._actor)

    def _ending(self) -> str | None:
        ray, landed = self._cluster.ray, self._seat.landed
        if self._node not in self._cluster.nodes():
            return "has left the Ray cluster" if landed else "it has left the Ray cluster"
        if not ray.wait([self._result], timeout=0)[0]:
            return None
        try:
            status, errors = ray.get(self._result)
        except ray.exceptions.RayError as error:
            if not landed:
                return f"Ray cannot run an actor there: {summarize(error)}"
            if isinstance(error, ray.exceptions.ActorUnavailableError) and not self._seat.ended:
                # It is only out of reach. Ask again: the answer comes when the node shim has ended.
                self._result = self._actor.run.remote(["-c", ""], b"", 0)
                return None
            return "lost its Ray actor"
        if landed:
            return "lost its processes"
        return str(errors.strip().rpartition("\n")[2]) or f"Python exited with code {status}"


class Group:
    """A gang's placement group, and an actor in each of its bundles."""

    def __init__(self, cluster: Cluster, gang: Gang) -> None:
        self._cluster = cluster
        self._shares = _shares(cluster, gang)
        self._bundles = [bundle(gang, ranks) for ranks in self._shares]
        self._group = cluster.ray.util.placement_group(self._bundles, strategy="STRICT_SPREAD")
        self._actors: list[Actor] = []

    def start(self) -> None:
        """Wait for the resources, unless the backend driver closes first."""
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy as InBundle

        cluster, driver = self._cluster, self._cluster.driver
        began, told = time.monotonic(), False
        while (table := cluster.ray.util.placement_group_table(self._group))["state"] != "CREATED":
            waited = time.monotonic() - began
            if driver.closing.wait(min(following.TICK, waited / 2)):
                return
            if waited > _QUIET_WAIT and not told and table["stats"]["scheduling_state"] in _NO_ROOM:
                told, count = True, len(self._bundles)
                wanted = f"{count} node{'s' * (count > 1)} with {describe(self._bundles[0])} free"
                driver.say(f"waiting for Ray to have {wanted}; Ctrl-C withdraws the request")
        cluster.recount()
        seats = driver.seats(self._shares, [int(one["CPU"]) for one in self._bundles])
        places, here = table["bundles_to_node_id"], cluster.ray.get_runtime_context().get_node_id()
        # If the job is cut in halves, that of rank 0 goes on. So let it be the one that has us.
        order = sorted(places, key=lambda n: (-self._shares[n], places[n] != here))
        for n, seat in zip(order, seats, strict=True):
            node = places[n]
            self._actors.append(
                Actor(cluster, node, seat, self._bundles[n], InBundle(self._group, n))
            )

    def is_over(self) -> bool:
        return sum(actor.is_over() for actor in self._actors) == len(self._actors)

    def close(self) -> None:
        self._cluster.ray.util.remove_placement_group(self._group)  # and its actors


def _shares(cluster: Cluster, gang: Gang) -> list[int]:
    nodes = [node["Resources"] for node in cluster.nodes().values()]
    if shares := fit(gang, nodes):
        return shares
    if cluster.can_grow():
        return spread(gang.ranks, gang.nodes or 1)
    kinds = [describe(node) for node in nodes]
    has = ", ".join(f"{kinds.count(kind)} with {kind}" for kind in sorted(set(kinds)))
    wanted = f"{gang.ranks} rank{'s' * (gang.ranks > 1)} with {describe(bundle(gang, 1))} each"
    wanted += f" on {gang.nodes} node{'s' * (gang.nodes > 1)}" if gang.nodes else ""
    raise BackendError(f"the Ray cluster has no room for {wanted}; its nodes are {has}")


def _check_address(address: str) -> None:
    if address == "local" or "://" in address:  # a new cluster; one that we are not a part of
        raise BackendError(
            f"RAY_ADDRESS={address} will not do: run ringway on a node of the cluster, "
            "with the head's HOST:PORT or with none"
        )
    if address == "auto":
        return
    try:
        place = urlsplit(f"//{address}")
        if not place.hostname or not place.port:
            raise ValueError
        socket.create_connection((place.hostname, place.port), _CONNECT_PATIENCE).close()
    except ValueError:
        raise BackendError(f"RAY_ADDRESS={address!r} is not valid; it takes HOST:PORT") from None
    except OSError as error:
        why = error.strerror or "no answer"
        raise BackendError(f"cannot reach the Ray cluster at {address}: {why}") from None


def _attach(driver: BackendDriver) -> Any:
    if importlib.util.find_spec("ray") is None:
        raise BackendError("the engine ray needs Ray: pip install 'ringway[ray]'")
    address = os.environ["RAY_ADDRESS"] = os.environ.get("RAY_ADDRESS") or "auto"
    _check_address(address)
    import ray

    which = "that was last started on this machine" if address == "auto" else f"at {address}"
    late = f"the Ray cluster {which} has not answered in {_ATTACH_PATIENCE:g} s"
    timer = threading.Timer(_ATTACH_PATIENCE, driver.fail, [late])
    timer.start()
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        if address == "auto" and isinstance(error, ConnectionError):
            raise BackendError(
                "no Ray cluster runs on this machine: start one, or set RAY_ADDRESS"
            ) from None
        raise BackendError(f"cannot attach to the Ray cluster: {summarize(error)}") from None
    finally:
        timer.cancel()
    return ray


def _run(driver: BackendDriver) -> None:
    cluster = Cluster(driver)
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as OnNode

    def start(node: str) -> Actor:
        cpus = int(cluster.nodes().get(node, {}).get("Resources", {}).get("CPU", 0))
        return Actor(cluster, node, driver.seats([0], [cpus])[0], {}, OnNode(node, soft=False))

    def workers() -> list[str]:  # a head that is given no CPUs is meant to run nothing
        return [key for key, node in cluster.nodes().items() if node["Resources"].get("CPU")]

    driver.listen()
    if isinstance(driver.wish, Gang):
        group = Group(cluster, driver.wish)
        group.start()
        following.attend(driver, group)
    else:
        following.follow(driver, workers, start)


def main() -> None:
    serve(_run)
