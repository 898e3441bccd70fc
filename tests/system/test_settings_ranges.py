"""Jobs get the right results at both ends of every setting's range."""

import json
import sys

import pytest

from ringway.scheduler import backend_config
from ringway.settings import TABLE
from tests.support.fake_nvml import Standin
from tests.support.network import site as site
from tests.support.network import succeed

pytestmark = [pytest.mark.slow, pytest.mark.hosts, pytest.mark.forked_ranks]

LOWEST = {"inline_limit": 0, "eager_limit": 0, "single_copy_limit": 1}
HIGHEST = {"inline_limit": "4KiB", "eager_limit": "16MiB", "single_copy_limit": "1GiB"}
ODD = {"inline_limit": 25, "eager_limit": 4099, "single_copy_limit": 0}

CALLS = """
    world = init()
    n = world.size
    after, before = (rank + 1) % n, (rank - 1) % n
    for count in (1, 1001, LONGEST):
        ramp = np.arange(count, dtype=np.int32)
        assert (world.allreduce(ramp + rank) == n * ramp + sum(range(n))).all()
        assert (world.broadcast(ramp + rank, n - 1) == ramp + n - 1).all()
        got = np.empty_like(ramp)
        world.sendrecv(ramp + rank, after, got, before)
        assert (got == ramp + before).all()
        part = ramp[: count // n + 1]
        parts = part + np.arange(n, dtype=np.int32)[:, None]
        assert (world.iallgather(part + rank).wait() == parts).all()
        assert (world.alltoall(parts * 0 + part + rank) == parts).all()
    time.sleep(0.15 * rank)
    assert world.agree(True) and world.heal().allreduce(True) == n
"""


@pytest.mark.parametrize(
    ("segment_size", "buffer_memory", "limits", "longest"),
    [
        ("4MiB", "16GiB", HIGHEST, 5 << 20),
        ("4MiB", "1MiB", LOWEST, 1 << 20),
        ("1KiB", "16GiB", LOWEST, 1 << 17),
        ("1KiB", "1MiB", HIGHEST, 1 << 17),
        (1031, 1048583, ODD, 1 << 17),
    ],
)
def test_sizes(site, segment_size, buffer_memory, limits, longest):
    one, two = site.switched(2)
    sizes = {"segment_size": segment_size, "buffer_memory": buffer_memory, **limits}
    for places in ([one] * 3, [one, one, two, two]):
        succeed(site.across(places, f"LONGEST = {longest}", CALLS, **sizes))


@pytest.mark.parametrize("seconds", [1e10, sys.float_info.max, "inf"])
def test_long_times(site, seconds):
    one, two = site.switched(2)
    times = dict.fromkeys(("timeout", "warn_after", "heartbeat_timeout"), seconds)
    awaiting = """
        import asyncio

        async def late_barrier():
            time.sleep(0.1 * rank)
            await init().ibarrier()

        asyncio.run(late_barrier())
    """
    succeed(site.across([one, one, two], "LONGEST = 1", CALLS, awaiting, **times))
    site.forks = False
    variables = {f"RINGWAY_{name.upper()}": str(value) for name, value in times.items()}
    launched = site.launch(2, "LONGEST = 1", CALLS, env=variables)
    assert (launched.returncode, launched.stderr) == (0, "")


def test_a_long_timeout_in_pytorch(site):
    body = """
        import torch.distributed as dist

        ringway.torch.init_process_group(timeout=sys.float_info.max)
        dist.barrier(dist.new_group())
    """
    site.forks = False
    site.finish(2, body)


def test_the_lease_of_a_cluster_queue_is_finite(monkeypatch):
    monkeypatch.setenv("RINGWAY_HEARTBEAT_TIMEOUT", "inf")
    assert backend_config.chosen("slurm", backend_config.BackendConfig()).lease == 86_400


@pytest.mark.parametrize(("end", "state"), [(0, "failed"), (2, "critical")], ids=["low", "high"])
def test_health_settings(site, end, state):
    names = [name for name in TABLE if name.startswith(("health_", "warning_", "critical_"))]
    variables = {f"RINGWAY_{n.upper()}": TABLE[n].values.allowed.split()[end] for n in names}
    variables["RINGWAY_HEALTH_DEADLINE"] = "3600"  # NVML cannot start within the lowest value.
    done = site.ringway("health", "--json", env=Standin(site.folder, 2).env | variables)
    assert done.stderr == ""
    *gpus, _host = json.loads(done.stdout)["devices"]
    # At the low end a GPU fails at once for its heat. At the high end its memory is too full.
    assert [gpu["state"] for gpu in gpus] == [state] * 2
