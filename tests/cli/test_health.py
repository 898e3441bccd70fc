import json
import os
import pty
import signal
import socket
import subprocess
import sys
import urllib.request
from contextlib import contextmanager

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.cli import call
from tests.support.fake_nvml import CUBE_MESH, HANG, LOST, Standin, workers
from tests.support.launcher import RINGWAY, read_until, wait_until

TIMING = {"RINGWAY_HEALTH_INTERVAL": "0.05", "RINGWAY_HEALTH_DEADLINE": "30"}


@pytest.fixture
def health(monkeypatch, capfd):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("psutil.sensors_temperatures", dict)
    monkeypatch.setattr("ringway.cli.health._RECHECK_DELAY", 0)

    def run(gpus, *arguments, **variables):
        with monkeypatch.context() as patch:
            for name, value in (gpus.env | TIMING | variables).items():
                patch.setenv(name, value)
            return call(capfd, "health", *arguments)

    return run


@contextmanager
def running(gpus, *arguments, **options):
    environ = os.environ | gpus.env | TIMING | {"TERM": "xterm"}
    environ.pop("CUDA_VISIBLE_DEVICES", None)
    with subprocess.Popen([*RINGWAY, "health", *arguments], env=environ, **options) as process:
        try:
            yield process
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
        finally:
            process.kill()
    assert not workers(gpus)


def test_with_no_driver_it_shows_the_host_and_says_nothing_of_it(tmp_path, health):
    code, out, err = health(Standin(tmp_path, 0), LD_LIBRARY_PATH="", CUDA_VISIBLE_DEVICES="9999")
    assert (code, err) == (0, "")
    assert socket.gethostname() in out
    assert not any(word in out for word in ("GPU", "NVML", "driver"))


def test_the_advice_follows_the_links_and_the_readings(tmp_path, health):
    gpus = Standin(tmp_path, 8, "cube-mesh")
    gpus.set(5, power=290, memory_total=8000, memory_free=4000)
    code, out, _ = health(gpus, "--json")
    devices, advice = json.loads(out).values()
    assert code == 0
    assert [device["id"] for device in devices] == [*gpus.uuids, socket.gethostname()]
    ring = advice["ring"]["order"]
    assert [CUBE_MESH[tuple(sorted((ring[i - 1], ring[i])))] for i in range(8)] == [2] * 8
    assert (advice["chunk"]["bytes"], advice["power"]["ids"]) == (768, [gpus.uuids[5]])


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({"memory_free": 0}, 0, "memory full, 0% free"),
        ({"clock_reasons": 0x40}, 0, "lasting hardware slowdown"),
        ({"temperature": 93, "memory_free": 0}, 1, "overheating, 93 °C; memory full"),
        ({"fault.all": LOST}, 1, "lost: the driver cannot reach it"),
    ],
)
def test_the_exit_code_tells_a_sick_gpu_from_a_busy_one(tmp_path, health, fields, code, words):
    gpus = Standin(tmp_path, 2)
    gpus.set(1, **fields)
    result = health(gpus)
    rows = result[1].splitlines()[1:4]
    assert result[0] == code
    assert [words in row for row in rows] == [False, True, False]


def test_a_hung_gpu_is_left_out_of_the_ring(tmp_path, health):
    gpus = Standin(tmp_path, 3, "switch")
    gpus.fault(1, HANG, "temperature")
    code, out, _ = health(gpus, "--json", RINGWAY_HEALTH_DEADLINE="1")
    devices, advice = json.loads(out).values()
    assert (code, devices[1]["state"], devices[1]["readings"]["power"]) == (1, "critical", None)
    assert sorted(advice["ring"]["order"]) == [0, 2]
    assert advice["ring"]["bandwidth"] > 100e9


def test_drain_and_restore(tmp_path, health):
    gpus = Standin(tmp_path, 2)
    assert health(gpus, "drain", "1", "--note", "[red]fan")[0] == 0
    code, out, _ = health(gpus)
    assert code == 1
    assert "drained by an operator: [red]fan" in out
    assert health(gpus, "restore", gpus.uuids[1])[:2] == (0, f"{gpus.uuids[1]} is healthy\n")
    assert health(gpus)[0] == 0


@pytest.mark.parametrize(
    ("arguments", "variables", "words"),
    [
        ("drain", {}, "needs a device"),
        ("drain 7", {}, "'7' is no device here"),
        ("restore GPU-", {}, "fits several"),
        ("drain 0 --watch", {}, "does not go with"),
        ("drain 0 --note \x1b[2J", {}, "one line"),
        ("drain 0", {"RINGWAY_STATE_DIR": __file__}, "cannot save the state"),
        ("--ring best", {}, "no strategy"),
        ("--size big", {}, "not a size"),
        ("--bind 127.0.0.1", {}, "goes with --serve"),
        ("", {"RINGWAY_CRITICAL_TEMPERATURE": "hot"}, "0 to 200"),
    ],
)
def test_wrong_usage_gets_one_message(tmp_path, health, arguments, variables, words):
    code, out, err = health(Standin(tmp_path, 2), *arguments.split(), **variables)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert words in err


def test_serving_needs_a_free_port_and_the_extra(tmp_path, health, monkeypatch):
    gpus = Standin(tmp_path, 0)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _, err = health(gpus, "--serve", str(taken.getsockname()[1]))
    assert (code, "already in use" in err) == (2, True)
    monkeypatch.delitem(sys.modules, "ringway.health.metrics")
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    code, _, err = health(gpus, "--serve", "0")
    assert (code, "ringway[metrics]" in err) == (2, True)


def test_metrics_follow_the_gpus_and_leave_out_what_is_unknown(tmp_path):
    gpus = Standin(tmp_path, 1, power=None)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def scrape():
        families = text_string_to_metric_families(direct.open(url).read().decode())
        return {
            sample.name.removeprefix("ringway_device_")
            + sample.labels.get("state", ""): sample.value
            for family in families
            for sample in family.samples
            if sample.labels["id"] == gpus.uuids[0]
        }

    with running(gpus, "--serve", "0", stderr=subprocess.PIPE) as process:
        url = read_until(process.stderr.fileno(), b"/metrics").split()[3].decode()
        assert url.startswith("http://127.0.0.1:")
        first = scrape()
        assert (first["temperature_celsius"], first["statehealthy"]) == (40, 1)
        assert "power_watts" not in first
        gpus.set(0, temperature=95)
        wait_until(lambda: scrape()["statefailed"])
        read_until(process.stderr.fileno(), f"failure: {gpus.uuids[0]} overheating".encode())


def test_watch_redraws_a_terminal(tmp_path):
    gpus = Standin(tmp_path, 1)
    ours, theirs = pty.openpty()
    with running(gpus, "--watch", stdout=theirs):
        read_until(ours, b"healthy")
        gpus.set(0, temperature=85)
        assert b"\x1b[2K" in read_until(ours, b"warning")
    os.close(ours)
    os.close(theirs)
