"""The queue's commands, from the command line to real jobs and back."""

import json
import os
import pty
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import queue as queueing
from tests.support.launcher import RINGWAY, TIMEOUT, read_until
from tests.support.queue import (
    cleared_after,
    gated,
    is_gone,
    kill,
    own_queue,
    processes_of,
    sh,
    states,
    until,
)

cli, new_queue = queueing.cli, queueing.queue

# Forks 20 processes that have done their imports, and lets them all submit at once.
RACE = """\
import contextlib, gc, os, ringway.control.process, ringway.cli
def submit(program):
    try:
        ringway.cli.main(["submit", "--", program])
    except SystemExit as exit:
        return exit.code
with contextlib.redirect_stderr(None):
    submit("no-such-program")
gc.freeze()
hold, release = os.pipe()
for _ in range(20):
    if not os.fork():
        os.close(release)
        os.read(hold, 1)
        os._exit(submit("true"))
os.close(release)
raise SystemExit(any([os.wait()[1] for _ in range(20)]))
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with own_queue(tmp_path_factory.mktemp("state")) as client:
        yield client


@pytest.fixture
def queue(shared, tmp_path, monkeypatch):
    """The queue that the commands use, with one CPU and no job."""
    monkeypatch.setenv("RINGWAY_STATE_DIR", str(shared._state_dir.root))
    monkeypatch.chdir(tmp_path)
    shared.start_server(detect=True, cpus=1, gpus=0)
    with cleared_after(shared):
        yield shared


@pytest.fixture
def submit(queue, cli):
    """A function that runs `ringway submit`, and returns the job's id."""

    def call(line, *words):
        code, out, err = cli(f"submit {line}", *words)
        assert (code, out, err) == (0, f"{int(out)}\n", "")
        return int(out)

    return call


@pytest.fixture
def start():
    """Starts a command line as a process of its own."""
    started = []

    def popen(line, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen([*RINGWAY, *shlex.split(line)], **pipes | options))
        return started[-1]

    yield popen
    for process in started:
        with process:
            process.kill()


def listed(cli, options=""):
    return json.loads(cli(f"jobs --json {options}")[1])["jobs"]


def test_a_job_runs_in_our_folder_and_environment(cli, submit, monkeypatch, tmp_path):
    monkeypatch.setenv("FLAVOUR", "lime")
    id = submit("-- sh -c 'pwd; echo $FLAVOUR >&2'")
    assert cli(f"wait {id}") == (0, "", "")
    assert cli(f"logs {id}") == (0, f"{tmp_path}\n", "lime\n")
    assert cli(f"why {id}") == (0, f"job {id} has succeeded\n", "")
    assert [(job["id"], job["state"]) for job in listed(cli)] == [(id, "succeeded")]

    Path("show.py").write_text("import sys; print(sys.argv[1:]); sys.exit(7)")
    code, out, err = cli("submit --follow show.py --wait -n 5")
    assert (code, out) == (7, f"{id + 1}\n['--wait', '-n', '5']\n")
    assert err == f"ringway: job {id + 1} has failed: exited with code 7\n"
    assert cli(f"wait {id},{id + 1}")[0] == 1
    ended = json.loads(cli(f"wait {id + 1} {id} --json")[1])["jobs"]
    assert [job["exit_code"] for job in ended] == [7, 0]


def test_requests_read_as_people_type_them(cli, submit):
    cli("server start --cpus 4 --gpus 1 --memory 16G --resource licence=2,disk=1")
    a, b = submit("--cpus 4 -- sleep 600"), submit("-- true")
    id = submit(
        "-n 2 --memory 4G --resource licence=1 --variant cpus=2 --variant cpus=1,gpus=0.5 "
        f"--priority -3 --time-limit 1h30m --array 1,3,10-14:2 --after {a},{b} --after {a} "
        "--retries 2 --name sweep -- true"
    )
    (job,) = listed(cli, id)
    shared = {"memory": 4 << 30, "licence": 1}
    assert job["variants"] == [shared | {"cpus": 2}, shared | {"cpus": 1, "gpus": 0.5}]
    keys = ("name", "ranks", "priority", "time_limit", "after", "retries")
    assert [job[key] for key in keys] == ["sweep", 2, -3, 5400, [str(a), str(b)], 2]
    assert [task["task"] for task in listed(cli, f"{id} --tasks")] == [1, 3, 10, 12, 14]
    assert "2 x cpus=2,memory=4G,licence=1 or cpus=1," in cli(f"jobs {id}")[1]


def test_wrong_usage_gets_one_message_and_queues_nothing(cli, queue):
    for line, words in [
        ("submit", "nothing to run"),
        ("submit missing.py", "no script 'missing.py'"),
        (f"submit {'long' * 100}.py", "no script"),
        ("submit -- missing", "no such program"),
        ("submit --cpus 3 -- true", "can never run"),
        ("submit --gpus 0.5 -- true", "can never run"),
        ("submit --cpus nan -- true", "cpus=nan"),
        ("submit --memory lots -- true", "not a size"),
        ("submit --time-limit 1h30 -- true", "not a time"),
        ("submit --array 9-1 -- true", "ends before it begins"),
        ("submit --array '' -- true", "array"),
        ("submit --after 999 -- true", "no job 999"),
        ("submit --after '' -- true", "not a job's id"),
        ("submit --resource licence -- true", "NAME=AMOUNT"),
        ("submit --variant cpus=1,cpus=2 -- true", "twice"),
        ("submit --grace -1 -- true", "grace='-1' is not valid"),
        ("submit --grace nan -- true", "grace='nan' is not valid"),
        ("submit -n 0 -- true", "ranks=0"),
        ("submit --retries -1 -- true", "retries=-1"),
        ("jobs --state done", "no state 'done'"),
        ("jobs --limit 0", "at least 1"),
        ("jobs 999", "no job 999"),
        ("logs 999", "no job 999"),
        ("why nine", "not a job's id"),
        ("wait", "--all"),
        ("wait 999", "no job 999"),
        ("wait --all --timeout soon", "not a time"),
        ("cancel 999 --all", "not both"),
        ("priority 999 1", "no job 999"),
        ("prune", "--older-than"),
        ("server start --cpus 0", "cpus=0"),
    ]:
        code, out, err = cli(line)
        assert (code, out, err.count("\n")) == (2, "", 1), line
        assert words in err
    assert cli("jobs") == (0, "no jobs\n", "")


def test_why_priority_and_cancel(queue, cli, submit):
    first = submit("-- sh -c 'setsid sleep 600 & echo $! > draft; mv draft pid; wait'")
    early, urgent = (submit(f"-- sh -c 'echo {name} >> order'") for name in ("early", "urgent"))
    dependent = submit(f"--after {first} -- true")
    assert f"job {first}" in cli(f"why {early}")[1]
    assert (
        json.loads(cli(f"why {dependent} --json")[1])["reason"]
        == f"waits for job {first} to succeed"
    )
    assert cli(f"wait {early} --timeout 10ms")[0] == 124
    assert cli(f"priority {early} -5") == (0, "", "")

    until(Path("pid").exists)
    assert cli(f"cancel {first}") == (0, "cancelled 1 task\n", "")
    assert is_gone(int(Path("pid").read_text()))
    assert cli(f"wait {early} {urgent}")[0] == 0
    assert Path("order").read_text() == "urgent\nearly\n"
    assert [job["id"] for job in listed(cli, "--state cancelled")] == [first, dependent]
    assert cli("cancel --all") == (0, "nothing was left to cancel\n", "")

    assert cli("prune --older-than 1d")[1] == "pruned 0 jobs\n"
    assert cli(f"prune {first}")[1] == "pruned 1 job\n"
    assert "pruned" in cli(f"logs {first}")[2]
    assert json.loads(cli("prune --all --json")[1]) == {"pruned": 3}
    ended(queue, submit("-- true"))
    assert cli("prune --older-than 0")[1] == "pruned 1 job\n"


def ended(queue, job):
    """Return the job once it has ended. Unlike `wait`, this marks no failure as reported."""
    until(lambda: queue.job(job).state.ended)
    return job


def test_waiting_for_all_counts_each_failure_once(queue, cli, submit):
    assert cli("wait --all") == (0, "", "")
    assert cli(f"wait {submit('-- false')}")[0] == 1
    assert cli("submit --wait -- false")[0] == 1
    cli(f"cancel {submit('-- sleep 600')}")
    assert cli("wait --all") == (0, "", "")

    failed = ended(queue, submit("-- false"))
    late = ended(queue, submit("--time-limit 0.1 -- sleep 600"))
    cli(f"cancel {failed} {late}")
    queue.stop_server()
    queue.start_server()
    code, out, err = cli("wait --all --json")
    assert (code, [job["id"] for job in json.loads(out)["jobs"]]) == (1, [int(failed), int(late)])
    assert f"job {failed} has failed" in err
    assert cli("wait --all") == (0, "", "")


def test_an_array_is_reported_once_each_of_its_failed_tasks_is(queue, submit):
    first, second = (submit("--array 0-2 -- sh -c 'exit $RINGWAY_TASK_ID'") for _ in range(2))
    queue.wait(f"{first}.1", f"{first}.2", f"{second}.1")
    ended(queue, first)
    assert [job.id for job in queue.wait(all=True)] == [int(second)]
    assert queue.wait(all=True) == []
    queue.prune(second)
    assert queue.wait(all=True) == []
    queue.prune(first)
    assert queue._state_dir.reported.read_bytes() == b""


def test_a_wait_that_times_out_reports_nothing(queue, cli, submit):
    failed, running = ended(queue, submit("-- false")), submit("-- sleep 600")
    assert cli("wait --all --timeout 0.1")[0] == 124
    cli(f"cancel {running}")
    assert [job.id for job in queue.wait(all=True)] == [int(failed)]


def test_an_empty_shell_variable_names_no_job(queue, cli, submit):
    jobs = [ended(queue, submit("-- true")), submit("-- sleep 600")]
    for line in ("prune", "prune ''", "prune ,", "prune --older-than ''", "cancel", "cancel ''"):
        assert cli(line)[0] == 2, line
    assert [queue.job(job).state.ended for job in jobs] == [True, False]


def test_logs_of_tasks_and_attempts(cli, submit):
    script = (
        r"printf '%s \303\251\377' $RINGWAY_TASK_ID; test $RINGWAY_TASK_ID$RINGWAY_ATTEMPT != 21"
    )
    id = submit("--wait --array 1-2 --retries 1 -- sh -c", script)
    entries = json.loads(cli(f"logs {id} --json")[1])["logs"]
    assert [(entry["task"], entry["attempt"], entry["text"]) for entry in entries] == [
        (1, 1, r"1 é\xff"),
        (2, 1, r"2 é\xff"),
        (2, 2, r"2 é\xff"),
    ]
    done = subprocess.run([*RINGWAY, "logs", str(id)], capture_output=True)
    assert done.stdout == b"".join(b"%d \xc3\xa9\xff" % task for task in (1, 2, 2))
    assert b"\n==> task %d.2, attempt 2 <==\n" % id in done.stderr


def test_a_long_queue_is_bounded_and_still_shows_what_runs(cli, submit):
    id = submit("--array 1-1000 -- sleep 600")
    submit(f"--name [red]x --after {id} -- true", "\x1b[2J\n")
    until(lambda: listed(cli, "--state running"))
    heading, *rows, footer = cli("jobs --tasks")[1].splitlines()
    assert len(rows) == 50
    assert rows[0].split()[:3] == [f"{id}.1", "sleep", "running"]
    assert rows[-1].split()[1] == "[red]x"
    assert rows[-1].index(r"true '\x1b[2J\n'") == heading.index("command")
    assert footer == "--all lists more; all tasks: 1,000 waiting, 1 running"
    assert cli("jobs --tasks --all")[1].count("\n") == 1003
    assert "running (0/1000 ended)" in cli("jobs")[1]
    assert len(listed(cli, "--tasks")) == 1001
    assert [job["id"] for job in listed(cli, "--name 's*'")] == [id]


# Markup, a shell's syntax, two kinds of escape sequence, two of line end, and a stray byte.
RAW = "[bold]'\"$(touch ran)\x1b[2J\x9b2J\n\u2028".encode() + b"\xff"
ODD = os.fsdecode(RAW)
SHOWN = r"$(touch ran)\x1b[2J\x9b2J\n\u2028"


def is_plain(text, lines):
    return text.count("\n") == lines and text.replace("\n", "").isprintable()


def test_odd_names_commands_and_folders_stay_text(cli, submit, queue, tmp_path, monkeypatch):
    (folder := tmp_path / ODD).mkdir()
    monkeypatch.chdir(folder)
    Path(ODD).write_text("#!/no/such/shell\n")
    Path(ODD).chmod(0o700)
    Path(f"{ODD}.py").touch()
    echo = submit("--wait -- printf %s", ODD)
    script = submit("--wait", f"{ODD}.py")
    broken = submit("--", f"./{ODD}")
    assert [piece.data for piece in queue.logs(echo)] == [RAW]

    code, _, message = cli(f"wait {broken}")
    why, table = cli(f"why {broken}")[1], cli("jobs")[1]
    assert code == 1
    for text, lines in ((message, 1), (why, 1), (table, 5)):
        assert is_plain(text, lines), text
        assert SHOWN in text
    assert all("[bold]'\"$(touch ran)" in row for row in table.splitlines()[2:4])

    spelt = RAW.decode(errors="backslashreplace")
    texts = [cli(line)[1] for line in ("jobs --json", f"why {broken} --json")]
    assert all(text.isascii() and is_plain(text, text.count("\n")) for text in texts)
    jobs = {job["id"]: job for job in json.loads(texts[0])["jobs"]}
    assert (jobs[echo]["command"][2], jobs[echo]["folder"]) == (spelt, f"{tmp_path}/{spelt}")
    assert (jobs[broken]["name"], jobs[script]["state"]) == (spelt, "succeeded")
    assert [job["id"] for job in listed(cli, f"--name *{ODD[-1]}")] == [broken]
    assert not list(tmp_path.rglob("ran"))


def test_odd_text_stays_text_in_error_messages(cli, queue):
    options = ("name", "group", "cpus", "memory", "array", "after", "time-limit", "variant")
    for line in (
        "submit {}",
        "submit {}.py",
        *(f"submit --{option} {{}} true" for option in options),
        "submit --resource {}=1 true",
        "server start --engine {}",
        "server start --group a={}",
        "jobs --state {}",
        "logs {}",
        "prune --older-than {}",
    ):
        code, out, err = cli(line.format(shlex.quote(ODD)))
        assert (code, out) == (2, ""), line
        assert is_plain(err, 1), err

    Path("$(touch ran) 'x").touch()
    advice = cli("submit --", "$(touch ran) 'x")[2].partition(", write ")[2]
    echoed = subprocess.run(sh(f"printf %s {advice}"), capture_output=True, text=True).stdout
    assert echoed == "./$(touch ran) 'x"


def test_ctrl_c_leaves_the_job_running(queue, start):
    script = shlex.quote(f"echo first; {gated('gate', 'echo last')[-1]}")
    submit = start(f"submit --follow -- sh -c {script}")
    id = int(read_until(submit.stdout.fileno(), b"\nfirst\n").split()[0])
    submit.send_signal(signal.SIGINT)
    assert submit.wait(TIMEOUT) == 130
    assert b"job %d goes on" % id in submit.stderr.read()

    logs = start(f"logs {id} --follow")
    read_until(logs.stdout.fileno(), b"first\n")
    Path("gate").touch()
    assert logs.communicate(timeout=TIMEOUT) == (b"last\n", b"")
    assert states(queue, id) == ["succeeded"]


def test_watching(queue, start, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    queue.submit(gated("gate"), name="[bold]x")
    terminal, other_end = pty.openpty()
    table, lines = start("jobs --watch", stdout=other_end), start("jobs --watch --json")
    assert b"[bold]x" in read_until(terminal, b"1 running")
    assert json.loads(lines.stdout.readline())["jobs"][0]["state"] == "running"
    lines.stdout.close()
    Path("gate").touch()
    read_until(terminal, b"1 succeeded")
    table.send_signal(signal.SIGINT)
    assert [(p.wait(TIMEOUT), p.stderr.read()) for p in (table, lines)] == [(130, b""), (141, b"")]
    os.close(terminal)
    os.close(other_end)


def test_the_id_and_its_newline_are_one_write(queue, start):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)  # which keeps writes apart
    with ours, theirs:
        unbuffered = os.environ | {"PYTHONUNBUFFERED": "1"}
        assert start("submit -- true", stdout=theirs, env=unbuffered).wait(TIMEOUT) == 0
        assert ours.recv(100) == b"%d\n" % queue.jobs()[0].id


def test_jobs_outlive_the_server(cli, new_queue):
    assert cli("server status") == (1, "no server is running\n", "")
    assert json.loads(cli("server status --json")[1]) == {"pid": None}
    assert json.loads(cli("server stop --json")[1]) == {"pid": None}
    cli("server start --cpus 1")
    cli("submit -- sh -c", f"echo ran >> runs; {gated('gate')[-1]}")
    cli("submit -- true")
    until(Path("runs").exists)
    kill(json.loads(cli("server status --json")[1])["pid"])
    assert [job["state"] for job in listed(cli)] == ["running", "waiting"]
    assert ["cpus", "1", "0", "set", "by", "hand"] in map(
        str.split, cli("server status")[1].split("\n")
    )
    assert "1 task running, 1 waiting" in cli("server stop")[1]
    Path("gate").touch()
    assert cli("wait --all")[0] == 0
    assert Path("runs").read_text() == "ran\n"

    last = json.loads(cli("server stop --json")[1])
    assert (last["running"], last["waiting"], is_gone(last["pid"])) == (0, 0, True)
    Path(last["folder"], "queue.db").write_bytes(b"nonsense" * 1000)
    for line in ("jobs", "submit -- true"):  # trouble with the queue is not wrong usage
        code, out, err = cli(line)
        assert (code, out, err.count("\n")) == (1, "", 1)
        assert "damaged" in err


def test_twenty_racing_submits_start_one_server(new_queue, tmp_path):
    race = subprocess.run([sys.executable, "-c", RACE], capture_output=True, timeout=4 * TIMEOUT)
    assert (race.returncode, race.stderr) == (0, b"")
    assert sorted(map(int, race.stdout.splitlines())) == list(range(1, 21))
    assert states(new_queue, *range(1, 21)) == ["succeeded"] * 20
    servers = processes_of(tmp_path / "state", "ringway.scheduler.server.daemon")
    assert [server.pid for server in servers] == [new_queue.status().pid]
