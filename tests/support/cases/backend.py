"""What both real engines must do for a backend. A test module gives `cluster` and `engine`."""

import os

import pytest

from tests.support.backend_owner import Owner, install
from tests.support.launcher import Lab, wait_until

SLEEPER = "subprocess.Popen(['sleep', '987'], start_new_session=True).pid"


def whole(cluster):
    """With both nodes, whatever the last case has lost."""
    if not cluster.two.processes():
        cluster.bring_back()
    return cluster


@pytest.fixture
def own(cluster, engine, tmp_path):
    install(site := cluster.folder / "site")
    with Lab(tmp_path) as lab:
        lab.env["PYTHONPATH"] = f"{site}:{lab.env.get('PYTHONPATH', site)}"
        yield lambda env=(), enter=(), **wish: Owner(
            lab, engine, cluster.env | dict(env), [*cluster.enter, *enter], **wish
        )


def is_clear(cluster):
    return (
        not any(map(cluster.processes, ["launch.backends", "backend_owner", "sleep 987"]))
        and cluster.idle()
    )


def test_a_gang_holds_its_nodes_until_its_owner_is_killed(cluster, own):
    owner = own(ranks=3, nodes=2)
    nodes = owner.expect("NodesReady")["nodes"]
    assert [(node["id"], node["ranks"]) for node in nodes] == [(0, 2), (1, 1)]
    found = sorted((node["name"], node["address"]) for node in nodes)
    assert found == [(host.name, host.ip) for host in cluster.hosts]
    for node in nodes:
        assert node["cpus"] >= node["ranks"]
        assert owner.ask(node, "socket.gethostname()") == node["name"]
        assert owner.ask(node, "os.nice(0)") == os.nice(0)
        variables = owner.ask(node, "list(os.environ)")
        assert not {"OMP_NUM_THREADS", "SLURM_PROCID", "SLURM_STEP_ID"} & set(variables)
        owner.ask(node, SLEEPER)

    second = own(ranks=4, nodes=2)
    assert "waiting" in second.expect("Notice")["text"]
    assert second.close() == ""
    owner.process.kill()
    wait_until(lambda: is_clear(cluster))  # also of the request that was withdrawn
    assert owner.process.stderr.read() == b""


def test_a_gang_that_can_never_fit_is_refused(own):
    text = own(ranks=64, nodes=2).expect("Error")["text"]
    assert "32 CPUs" in text or "64 ranks" in text
    assert "\n" not in text


def lose_a_node_silently(cluster, own, give_up=lambda: None):
    owner = own(ranks=2, nodes=2, silence=3)
    one, two = sorted(owner.expect("NodesReady")["nodes"], key=lambda node: node["name"])
    cluster.lose(silently=True)
    gone = owner.expect("NodeLost")
    give_up()
    if not gone["ended"]:
        gone = owner.expect("NodeLost")
    assert (gone["id"], gone["ended"]) == (two["id"], True)
    assert owner.ask(one, "socket.gethostname()") == "node1"
    assert owner.close() == ""
    wait_until(lambda: is_clear(cluster))
