"""The command line: what it runs, what it refuses, and what it imports."""

import importlib
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from ringway.cli.app import COMMANDS
from ringway.settings import TABLE
from tests.support.cli import call
from tests.support.launcher import RINGWAY, Lab


@pytest.fixture
def lab(tmp_path):
    with Lab(tmp_path) as lab:
        yield lab


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Calls the command in this process, and returns its exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "show.py").write_text("import sys; print(sys.argv[1:])")
    return lambda *arguments: call(capsys, *arguments)


@pytest.mark.parametrize("target", [["show.py"], ["-m", "show"], ["--", sys.executable, "show.py"]])
@pytest.mark.parametrize("option", ["-n", "--ranks"])  # only the second goes through the parser
def test_arguments_after_the_target_go_to_the_target(cli, option, target):
    rest = ["-n", "5", "--help", "--", "-m", "a b"]
    assert cli("run", option, "1", *target, *rest) == (0, f"[0] {rest}\n", "")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run show.py", "-n"),
        ("run -n 0 show.py", "not 0"),
        ("run -n two show.py", "integer"),
        ("run -n 2", "nothing to run"),
        ("run -n 2 missing.py", "no script 'missing.py'"),
        ("run -n 2 .", "is a folder"),
        ("run -np 2 sh job.sh", "-- sh job.sh"),  # as with mpirun
        ("run -n 2 /bin/sh", "not a Python script"),
        ("run -n 2 -m missing", "no module 'missing'"),
        ("run -n 2 -m __main__", "no module '__main__'"),
        ("run -n 2 -m show.py", "leave out -m"),
        ("run -n 2 -- missing", "no program 'missing'"),
        ("run -n 2 -- ./show.py", "not executable"),
        ("run -n 2 --frobnicate show.py", "--frobnicate"),
        ("rnu", "'run'"),
    ],
)
def test_wrong_usage_gets_one_message(cli, arguments, words):
    code, out, err = cli(*arguments.split())
    assert (code, out) == (2, "")
    assert words in err.splitlines()[-1]


def test_a_program_that_the_kernel_refuses(cli, tmp_path):
    (tmp_path / "show.py").chmod(0o755)
    code, _, err = cli("run", "-n", "2", "--", "./show.py")
    assert code == 2
    assert err.count("#!") == 1


@pytest.mark.parametrize("arguments", ["run -n 3 show.py", "settings"])
def test_a_bad_setting_is_reported_once(cli, monkeypatch, arguments):
    monkeypatch.setenv("RINGWAY_TIMEOUT", "soon")
    code, out, err = cli(*arguments.split())
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert "RINGWAY_TIMEOUT='soon'" in err


def test_an_unknown_setting_warns(lab):
    result = lab.ringway("settings", env={"RINGWAY_TIMEOT": "5"})
    assert (result.returncode, result.stderr.count("\n")) == (0, 1)
    assert "the nearest is RINGWAY_TIMEOUT" in result.stderr


def test_settings(cli, monkeypatch):
    monkeypatch.setenv("RINGWAY_SEGMENT_SIZE", "1M")
    assert "segment_size = 1 MiB  (from RINGWAY_SEGMENT_SIZE)" in cli("settings")[1]
    entries = {e["name"]: e for e in json.loads(cli("settings", "--json")[1])["settings"]}
    assert list(entries) == list(TABLE)
    size, timeout = entries["segment_size"], entries["timeout"]
    assert (size["value"], size["source"]) == (1 << 20, "environment")
    assert (timeout["value"], timeout["source"]) == (None, "default")


def test_version(cli):
    code, out, _ = cli("--version")
    assert (code, out.split()[0]) == (0, "ringway")


def all_commands():
    for name in COMMANDS:
        yield name
        inner = getattr(importlib.import_module(f"ringway.cli.{name}"), "COMMANDS", ())
        yield from (f"{name} {command}" for command in inner)


@pytest.mark.parametrize("command", ["", *all_commands()])
def test_help_has_an_example(cli, command):
    code, out, _ = cli(*command.split(), "--help")
    assert code == 0
    assert f"ringway {command}" in out.partition("Example")[2]


@pytest.mark.parametrize("arguments", ["--help", "run -n 1 -- true"])
def test_neither_launcher_nor_agent_imports_anything_heavy(lab, arguments):
    result = lab.ringway(*arguments.split(), env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "ringway.cli" in imported
    assert ("typer" in imported) == (arguments == "--help")
    assert not imported & {"numpy", "rich", "psutil", "asyncio", "ringway._engine", "ringway.comm"}


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
@pytest.mark.parametrize(
    ("line", "wanted", "unwanted"),
    [
        ("ringway s", "submit", "jobs"),
        ("ringway submit --t", "--time-limit", "--array"),
        ("ringway server st", "status", "submit"),
        ("ringway server stop --", "--cancel", "--cpus"),
        ("ringway simulate collective allreduce --to", "--topology", "--size"),
    ],
)
def test_completion(cli, monkeypatch, shell, line, wanted, unwanted):
    monkeypatch.setenv("_RINGWAY_COMPLETE", f"complete_{shell}")
    if shell == "bash":
        monkeypatch.setenv("COMP_WORDS", line)
        monkeypatch.setenv("COMP_CWORD", str(line.count(" ")))
    else:
        monkeypatch.setenv("_TYPER_COMPLETE_ARGS", line)
        monkeypatch.setenv("_TYPER_COMPLETE_FISH_ACTION", "get-args")
    code, out, _ = cli()
    assert (code, wanted in out, unwanted in out) == (0, True, False)


@pytest.mark.parametrize(
    ("shell", "script"),
    [
        (
            "bash",
            'eval "$(ringway --show-completion)"; COMP_WORDS=(ringway jobs --w) COMP_CWORD=2;'
            '_ringway_completion ringway; echo "${COMPREPLY[@]}"',
        ),
        (
            "zsh",  # its completion system needs a terminal, so these two stand in for it
            'compdef() { completer=$1 }; _arguments() { print -r -- ${${@#*\\(\\(\\"}%%\\"*} };'
            'eval "$(ringway --show-completion)"; words=(ringway jobs --w) CURRENT=3; $completer',
        ),
        ("fish", "ringway --show-completion | source; complete -C 'ringway jobs --w'"),
    ],
)
def test_completion_in_a_real_shell(lab, shell, script):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    result = lab.call([shell, "-c", script], env={"PATH": path, "HOME": str(lab.folder)})
    assert result.stdout.split()[0] == "--watch"


@pytest.mark.parametrize("arguments", ["--help", "settings", "health --watch --json"])
def test_a_reader_that_leaves_ends_the_command_quietly(lab, arguments):
    reader, writer = os.pipe()
    os.close(reader)
    result = lab.ringway(*arguments.split(), stdout=writer, env={"RINGWAY_STATE_DIR": "state"})
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, "")


def test_stdout_may_be_closed(lab):
    command = ["sh", "-c", '"$@" >&-', "sh", *RINGWAY, "jobs", "--json"]
    result = lab.call(command, env={"RINGWAY_STATE_DIR": "state"})
    assert (result.returncode, result.stderr) == (0, "")


def test_output_to_a_full_disk(lab):
    result = lab.call(["sh", "-c", '"$@" > /dev/full', "sh", *RINGWAY, "settings"])
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "No space left" in result.stderr


def test_files_in_the_working_folder_do_not_disturb_the_agent(cli, tmp_path):
    (tmp_path / "signal.py").write_text("raise SystemExit('the wrong signal module')")
    assert cli("run", "-n", "1", "--", "true") == (0, "", "")
