"""A queue's agent starts and watches ranks with the same care as `ringway run`."""

import os
import resource
import signal
import time
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import psutil
import pytest

from ringway.control import framing, messages, process, unix
from ringway.launch.queue_agent.messages import (
    Attached,
    Attempt,
    Cancel,
    Ended,
    Event,
    InitRemote,
    Launch,
    LeaseGrant,
    LeaseRequest,
    LogText,
    NodeResources,
    RankResources,
)
from tests.support.launcher import TIMEOUT, wait_until
from tests.support.queue_agent import Server, is_alive, open_channel

UNTIL_USR1 = "trap 'exit 0' USR1; echo $$; while :; do sleep 0.05; done"


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path) as server:
        if not server.expect(NodeResources).gpus:
            wait_until(lambda: not psutil.Process(server.pid).children())  # the GPU monitor's end
        yield server


def start_gang(server):
    """Start two idle ranks. Return the attempt, its RINGWAY_JOB, and the ranks' process ids."""
    attempt = server.start("echo $RINGWAY_JOB $$; exec sleep 99", [RankResources()] * 2)
    server.pids(attempt, 2)
    lines = [line.split() for line in sorted(server.log(attempt).splitlines())]
    return attempt, lines[0][1], [int(line[2]) for line in lines]


def connect_as_rank(job):
    sock = unix.connect(unix.agent_address(job))
    sock.settimeout(TIMEOUT)
    return framing.Channel(sock, messages.RankEnded | messages.Waiting)


def thread_states(pid):
    return {psutil.Process(thread.id).status() for thread in psutil.Process(pid).threads()}


@contextmanager
def no_free_descriptor(pid):
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    lowest_free = next(n for n in count() if not Path(f"/proc/{pid}/fd/{n}").is_symlink())
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (lowest_free, limits[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)


def test_a_dead_ranks_last_message_is_read_and_its_blame_passed_on(server):
    attempt, job, pids = start_gang(server)
    os.kill(server.pid, signal.SIGSTOP)
    wait_until(lambda: thread_states(server.pid) == {psutil.STATUS_STOPPED})
    for _ in range(5):  # the loop accepts one connection in a turn
        connect_as_rank(job).close()
    with connect_as_rank(job) as rank_0:
        rank_0.send(messages.FailureCause(0, (1,)))
    os.kill(pids[0], signal.SIGKILL)
    wait_until(lambda: not is_alive(pids[0]))
    with connect_as_rank(job) as rank_1:
        os.kill(server.pid, signal.SIGCONT)
        assert rank_1.receive() == messages.RankEnded(0, "was killed by SIGKILL", (1,))
    os.kill(pids[1], signal.SIGTERM)
    assert server.end(attempt).reason == "rank 1 was killed by SIGTERM"


def test_a_gang_starts_one_rank_in_a_turn_and_holds_up_no_other_job(server):
    gang, single = server.program("echo $$"), server.program("echo $$")
    server.send(gang, single)
    server.wait_until_read()
    first, second = Attempt(gang.job, 0, 1), Attempt(single.job, 0, 1)
    server.send(Launch(first, [RankResources()] * 4), Launch(second, [RankResources()]))
    assert (server.end(first).result, server.end(second).result) == ("succeeded", "succeeded")
    ranks = [int(line.split()[1]) for line in sorted(server.log(first).splitlines())]
    [other] = server.pids(second, 1)
    pid_max = int(Path("/proc/sys/kernel/pid_max").read_text())
    in_order = sorted([*ranks, other], key=lambda pid: (pid - ranks[0]) % pid_max)
    assert in_order == [ranks[0], other, *ranks[1:]]


def test_a_gang_can_be_cancelled_while_it_starts(server):
    program = server.program("exec sleep 99")
    attempt = Attempt(program.job, 0, 1)
    server.send(program, Launch(attempt, [RankResources()] * 8), Cancel(attempt))
    ended = server.end(attempt)
    assert (ended.result, ended.exit_code) == ("cancelled", 143)


def test_the_open_file_limit_is_raised_or_named_before_a_rank_starts(server):
    resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (32, 128))
    ended = server.run("touch ran", [RankResources()] * 40)
    assert (ended.result, ended.exit_code, ended.began) == ("failed", None, False)
    assert (
        ended.reason == "40 ranks need 136 open files, and the limit is 128; raise it (ulimit -n)"
    )
    assert not (server.work / "ran").exists()

    running = server.start("echo $$; exec sleep 99", [RankResources()] * 20)
    server.pids(running, 20)
    assert server.run("true", [RankResources()] * 20).reason.startswith(
        "40 ranks, 20 of them in other jobs, need 136 open files"
    )


def test_the_rank_server_sleeps_while_it_has_no_descriptor_to_accept_with(server):
    _, job, _ = start_gang(server)
    with no_free_descriptor(server.pid):
        rank = connect_as_rank(job)
        rank.send(messages.Subscribe(0, 0))
        wait_until(lambda: thread_states(server.pid) == {psutil.STATUS_SLEEPING})
    with rank:
        assert rank.receive() == messages.Waiting(())


def test_the_agent_sleeps_while_it_has_no_descriptor_to_accept_a_server_with(server):
    with no_free_descriptor(server.pid):
        channel = open_channel(server.folder)
        wait_until(lambda: thread_states(server.pid) == {psutil.STATUS_SLEEPING})
    with channel:
        channel.socket.settimeout(TIMEOUT)
        assert isinstance(channel.receive(), Attached)


def finish_unnoticed(agent, rank):
    """Suspend the agent, and let a rank that runs `UNTIL_USR1` succeed meanwhile."""
    os.kill(agent, signal.SIGSTOP)
    wait_until(lambda: thread_states(agent) == {psutil.STATUS_STOPPED})
    os.kill(rank, signal.SIGUSR1)
    wait_until(lambda: not is_alive(rank))


def test_a_job_that_has_succeeded_before_its_cancellation_keeps_its_result(server):
    attempt = server.start(UNTIL_USR1)
    finish_unnoticed(server.pid, *server.pids(attempt, 1))
    server.send(Cancel(attempt))
    os.kill(server.pid, signal.SIGCONT)
    assert server.end(attempt).result == "succeeded"


def test_a_job_that_has_succeeded_before_the_lease_ran_out_keeps_its_result(server):
    program, lease = server.program(UNTIL_USR1), 2.0
    agent, sock = process.start_module("ringway.launch.queue_agent.remote")
    sock.settimeout(TIMEOUT)

    def expect(kind):
        while not isinstance(event := channel.receive(), kind):
            if isinstance(event, LeaseRequest):
                channel.send(LeaseGrant(event.time))
        return event

    try:
        with framing.Channel(sock, Event) as channel:
            channel.send(InitRemote(b"secret", lease, []))
            expect(Attached)
            channel.send(program)
            channel.send(Launch(Attempt(program.job, 0, 1), [RankResources()]))
            finish_unnoticed(agent.pid, int(expect(LogText).data))
            time.sleep(lease)
            agent.send_signal(signal.SIGCONT)
            assert expect(Ended).result == "succeeded"
    finally:
        agent.send_signal(signal.SIGCONT)
        agent.wait(TIMEOUT)
