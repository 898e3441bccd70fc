"""Tests of `BackendClient` on both Slurm and Ray. A test module gives `cluster` and `engine`."""

import os

import pytest

from tests.support.backend_client import ClientProcess, install
from tests.support.launcher import Lab, wait_until

SLEEPER = "subprocess.Popen(['sleep', '987'], start_new_session=True).pid"


def with_both_nodes(cluster):
    """Return the cluster, and bring its second node back if an earlier test has lost it."""
    if not cluster.two.processes():
        cluster.bring_back()
    return cluster


@pytest.fixture
def start_client(cluster, engine, tmp_path):
    install(site := cluster.folder / "site")
    with Lab(tmp_path) as lab:
        lab.env["PYTHONPATH"] = f"{site}:{lab.env.get('PYTHONPATH', site)}"
        yield lambda env=(), enter=(), **wanted: ClientProcess(
            lab, engine, cluster.env | dict(env), [*cluster.enter, *enter], **wanted
        )


def is_clear(cluster):
    return (
        not any(map(cluster.processes, ["launch.backends", "backend_client", "sleep 987"]))
        and cluster.idle()
    )


def test_a_gang_holds_its_nodes_until_its_client_is_killed(cluster, start_client):
    client = start_client(ranks=3, nodes=2)
    nodes = client.expect("NodesReady")["nodes"]
    assert [(node["id"], node["ranks"]) for node in nodes] == [(0, 2), (1, 1)]
    found = sorted((node["name"], node["address"]) for node in nodes)
    assert found == [(host.name, host.ip) for host in cluster.hosts]
    for node in nodes:
        assert node["cpus"] >= node["ranks"]
        assert client.ask(node, "socket.gethostname()") == node["name"]
        assert client.ask(node, "os.nice(0)") == os.nice(0)
        variables = client.ask(node, "list(os.environ)")
        assert not {"OMP_NUM_THREADS", "SLURM_PROCID", "SLURM_STEP_ID"} & set(variables)
        client.ask(node, SLEEPER)

    second = start_client(ranks=4, nodes=2)
    assert "waiting" in second.expect("Notice")["text"]
    assert second.close() == ""
    client.process.kill()
    wait_until(lambda: is_clear(cluster))  # the withdrawn request is gone too
    assert client.process.stderr.read() == b""


def test_a_gang_that_can_never_fit_is_refused(start_client):
    text = start_client(ranks=64, nodes=2).expect("Error")["text"]
    assert "32 CPUs" in text or "64 ranks" in text
    assert "\n" not in text


def lose_a_node_silently(cluster, start_client, give_up=lambda: None):
    client = start_client(ranks=2, nodes=2, node_timeout=3)
    one, two = sorted(client.expect("NodesReady")["nodes"], key=lambda node: node["name"])
    cluster.lose(silently=True)
    lost = client.expect("NodeLost")
    give_up()
    if not lost["ended"]:
        lost = client.expect("NodeLost")
    assert (lost["id"], lost["ended"]) == (two["id"], True)
    assert client.ask(one, "socket.gethostname()") == "node1"
    assert client.close() == ""
    wait_until(lambda: is_clear(cluster))
