"""Joining a job, failing to, and leaving it."""

import sys
import textwrap

import psutil
import pytest

from tests.support.faults import runner as runner
from tests.support.faults import summary

pytestmark = pytest.mark.slow


def test_names_load_on_use_and_a_rank_loads_only_what_it_needs(runner):
    script = """
        import sys, ringway
        assert "numpy" not in sys.modules
        ringway.init().barrier()
        late = {"asyncio", "logging", "psutil", "rustworkx", "ringway.health"}
        late |= {"ringway.comm.net.routes", "ringway.comm.bootstrap.store"}
        assert not late & sys.modules.keys(), late & sys.modules.keys()
        from importlib.util import find_spec
        assert not [name for name in late if not find_spec(name)], "a listed module is gone"
        assert ringway.health.Monitor and not hasattr(ringway, "wealth")
    """
    result = runner.call([sys.executable, "-c", textwrap.dedent(script)])
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("switch", ["variable", "argument", "off"])
def test_the_debug_log_shows_the_start_and_no_secret(runner, switch):
    body = f"""
        init(transport="tcp", log={"debug" if switch == "argument" else None!r})
        note("secrets", [os.environ["RINGWAY_JOB"], ringway.comm.job._job.config.key.hex()])
        note("logging", "logging" in sys.modules)
    """
    result = runner.launch(2, body, env={"RINGWAY_LOG": "debug"} if switch == "variable" else {})
    assert result.returncode == 0, result.stderr
    for rank in map(runner.launched, range(2)):
        assert rank["logging"].value == (switch != "off")
        assert not [secret for secret in rank["secrets"].value if secret in result.stderr]
    for line in [
        "rendezvous: rank 0 of 2 opens the rendezvous at this host (UnixEndpoint)",
        "rendezvous: rank 1 has connected to rank 0",
        "startup: rank 1 is on host 0 of 1",
        "startup: peer 1 starts its engine",
        "rendezvous: rank 0 leaves the rendezvous: ok",
    ]:
        assert (line in result.stderr) == (switch != "off"), result.stderr


def test_alone_and_twice(runner):
    body = """
        attempt("bad value", init, timeout="soon")
        attempt("half", init, rank=0)
        attempt("beyond", init, rank=2, size=2)
        attempt("no launcher", init, rank=0, size=2)
        world = init(timeout=5)
        note("world", [world.rank, world.size, world.allreduce(3)])
        note("same", init() is world and init(timeout=5) is world)
        attempt("changed", init, timeout=6)
    """
    result = runner.call([sys.executable, runner.script(body)])
    assert (result.returncode, result.stderr) == (0, "")
    rank = runner.launched(0)
    assert (rank["world"].value, rank["same"].value) == ([0, 1, 3], True)
    for name, shown in {
        "bad value": "timeout='soon' is not valid",
        "half": "rank and size go together",
        "beyond": "rank=2 is not below size=2",
        "no launcher": "use `ringway run -n N`",
        "changed": "timeout is 5 s since the first call of init(), and cannot become 6 s",
    }.items():
        assert rank[name].error == "ValueError"
        assert shown in rank[name].text


@pytest.mark.forked_ranks
def test_threads_that_call_init_at_once_get_one_world(runner):
    body = """
        from concurrent.futures import ThreadPoolExecutor
        worlds = set(ThreadPoolExecutor(4).map(lambda _: init(), range(4)))
        note("worlds", [world.allreduce(1) for world in worlds])
    """
    assert [rank["worlds"].value for rank in runner.finish(2, body)] == [[2], [2]]


def test_an_unknown_name_is_warned_about_once(runner):
    body = """
        if rank == 0:
            os.environ["RINGWAY_ALGORITM"] = "ring"
        init(**({"warn_afer": 1} if rank == 1 else {}))
        init()
    """
    result = runner.launch(3, body, env={"RINGWAY_TIMEOT": "5"})
    assert result.returncode == 0
    for name in ("RINGWAY_TIMEOT", "RINGWAY_ALGORITM", "warn_afer"):
        assert result.stderr.count(f"no setting {name};") == 1


@pytest.mark.parametrize(
    ("name", "value", "shown"), [("reproducible", True, "true"), ("segment_size", "1M", "1 MiB")]
)
@pytest.mark.forked_ranks
def test_ranks_that_disagree_on_a_setting(runner, name, value, shown):
    body = f'attempt("init", init, {name}={value!r} if rank == 2 else None)'
    for rank in runner.finish(3, body):
        assert rank["init"].error == "MismatchError"
        assert f"ranks disagree on the setting {name}\n" in rank["init"].text
        assert f"rank 2 has {shown}\n" in rank["init"].text


@pytest.mark.forked_ranks
def test_settings_that_may_differ(runner):
    body = """
        own = {"inline_limit": 0, "eager_limit": 0, "warn_after": 99, "heartbeat_timeout": 99}
        world = init(**own) if rank else init()
        for count in (1, 100, 10_000, BIG):
            world.sendrecv(np.full(count, rank), 1 - rank, out := np.empty(count, int), 1 - rank)
            assert (out == 1 - rank).all() and (world.allreduce(out) == 1).all()
    """
    assert [rank.output() for rank in runner.finish(2, body)] == ["", ""]


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ('os.environ["RINGWAY_SIZE"] = "3"', "rank 0 has 2, and rank 1 has 3"),
        ("ringway.comm.bootstrap.startup.PROTOCOL += 1", "Install the same version for all ranks"),
    ],
)
@pytest.mark.forked_ranks
def test_ranks_that_do_not_belong_together(runner, change, shown):
    for rank in runner.finish(2, f"if rank: {change}", 'attempt("init", init)'):
        assert rank["init"].error == "MismatchError"
        assert shown in rank["init"].text


@pytest.mark.forked_ranks
def test_two_processes_with_one_rank(runner):
    body = 'attempt("init", init, rank=min(rank, 1))'
    for rank in runner.finish(3, body):
        assert rank["init"].error == "MismatchError"
        assert "two processes claim to be rank 1" in rank["init"].text
        assert rank["init"].text.count("\n  process ") == 2


@pytest.mark.parametrize(
    ("victim", "ending", "code", "shown"),
    [
        (0, "die()", 137, "rank 0 was killed"),
        (2, "1 / 0", 1, "[2] ZeroDivisionError"),
        (0, "sys.exit()", 1, "rank 0 had exited early"),
        (1, "sys.exit()", 1, "rank 1 had exited early"),
    ],
)
def test_a_rank_that_ends_before_init(runner, victim, ending, code, shown):
    body = f"""
        touch(f"started{{rank}}")
        if rank == {victim}:
            for peer in range(3):
                wait_for_file(f"started{{peer}}")
            {ending}
        init()
    """
    result = runner.launch(3, body)
    assert result.returncode == code
    assert shown in summary(result)
    for number in {0, 1, 2} - {victim}:
        assert f"[{number}] ringway.RankFailedError: rank {victim} " in result.stderr


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("exchanges", [1, 2])
@pytest.mark.forked_ranks
def test_a_rank_that_dies_within_init(runner, victim, exchanges):
    body = f"""
        from ringway.comm.bootstrap.rendezvous import Rendezvous
        if rank == {victim}:
            steps = [Rendezvous.exchange] * {exchanges} + [lambda *args: die()]
            Rendezvous.exchange = lambda *args: steps.pop(0)(*args)
        attempt("init", init)
    """
    ranks = runner.ranks(3, body)
    del ranks[victim]
    for rank in ranks:
        assert (rank["init"].error, rank["init"].ranks) == ("RankFailedError", [victim])
        assert rank.wait() == 0


@pytest.mark.parametrize("late", [0, 1])
@pytest.mark.forked_ranks
def test_a_late_rank_is_named_and_can_still_join(runner, late):
    body = f"""
        def show(text, category, filename, *rest):
            if "for rank {late} to call ringway.init()" in str(text):
                note("warning", os.path.basename(filename))
        warnings.showwarning = show
        if rank == {late}:
            wait_for_file("go")
        note("sum", init().allreduce(1))
    """
    ranks = runner.ranks(3, body, warn_after=0.3)
    assert ranks[1 - late]["warning"].value == ranks[2]["warning"].value == "job.py"
    runner.touch("go")
    assert [rank["sum"].value for rank in ranks] == [3, 3, 3]


def test_a_deadline_at_init(runner):
    result = runner.launch(2, 'wait_for_file("never") if rank else init(timeout=0.3)')
    assert "rank 0 has waited 0.3 s for rank 1 to call ringway.init()" in result.stderr
    assert "rank 1 did not respond" in summary(result)


def test_a_job_holds_no_socket_and_no_file_in_dev_shm(runner):
    body = """
        families = set()
        sys.addaudithook(lambda name, args: name == "socket.bind" and families.add(args[0].family))
        init().allreduce(np.ones(BIG))
        note("bound", [family.name for family in families])
        wait_for_file("never")
    """
    for rank in runner.ranks(2, body):
        assert set(rank["bound"].value) <= {"AF_UNIX"}
        process = psutil.Process(rank.process.pid)
        assert process.net_connections("inet") == []
        assert not [area.path for area in process.memory_maps() if "/dev/shm" in area.path]


@pytest.mark.parametrize(
    "call",
    [
        "world.recv(np.ones(1))",
        "world.send(np.ones(BIG), 1 - rank)",
        "world.irecv(np.ones(1)).wait()",
        "groups[rank].barrier()",
        "while True: world.allreduce(np.ones(1000))",
    ],
)
@pytest.mark.forked_ranks
def test_a_daemon_thread_in_a_call_does_not_spoil_the_exit(runner, call):
    body = f"""
        world = init()
        *groups, last = [world.split(0) for _ in range(3)]
        def work():
            try:
                {call}
            except ringway.RankFailedError:
                pass  # the peer was the first to exit
        threading.Thread(target=work, daemon=True).start()
        time.sleep(0.1)
        last.barrier()
    """
    assert [rank.output() for rank in runner.finish(2, body)] == ["", ""]


def test_threads_and_exit_functions_may_outlast_the_script(runner):
    body = """
        import atexit
        world = init()
        atexit.register(lambda: note("atexit", world.allreduce(2)))
        threading.Timer(0.2, lambda: note("thread", world.allreduce(1))).start()
    """
    for rank in runner.finish(2, body):
        assert (rank["thread"].value, rank["atexit"].value) == (2, 4)
