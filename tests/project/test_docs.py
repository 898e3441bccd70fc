"""The README and the manual stay true: their code runs, their commands parse, their links lead.

The blocks that need Slurm or Ray run where those do, in tests/support/cases/manual.py.
"""

import os
import re
import shlex
import sys
import tomllib
from pathlib import Path
from unittest import mock

import pytest
from typer.core import TyperCommand

from ringway.cli.app import dispatch
from tests.support import hosts
from tests.support.fake_nvml import Standin
from tests.support.manual import LANGUAGES, PAGES, ROOT, TOOL, Reader, commands
from tests.support.queue import own_queue

pytestmark = [pytest.mark.slow, pytest.mark.hosts]

# The commands in code blocks that are not run. They are checked like those in the text.
NOT_RUN = {
    ("README.md", "pip install"): "it would compile the package, and change the environment",
    ("README.md", "make demo"): "it installs packages; test_examples.py runs its program",
    ("README.md", "make test"): "it is what runs this test",
    ("testing.md", "make test"): "it is what runs this test",
    ("testing.md", "make test-quick"): "it is what runs this test",
    ("testing.md", "make lint"): "it takes minutes, and .ci/run runs it",
    ("performance.md", "make bench"): "it installs three MPIs, and needs a quiet machine",
}

# Stand-ins for the user's programs.
PROGRAMS = {
    **dict.fromkeys(["train.py", "evaluate.py", "trial.py", "package/train.py"], ""),
    **dict.fromkeys(["solver", "trial", "report"], "#!/bin/sh\n"),
}

# The fixtures that a page's blocks need.
NEEDS = {
    "health.md": ["two_gpus"],
    "placement.md": ["four_gpus"],
    "queue.md": ["two_gpus", "jobs_that_must_succeed"],
    "simulating-collectives.md": ["nccl_log"],
}


def pages_with(condition):
    pages = [page for page in PAGES if any(map(condition, page.blocks))]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Reader(tmp_path) as reader:
        for name, text in PROGRAMS.items():
            reader.save(name, text)
        yield reader


@pytest.fixture
def two_gpus(reader):
    reader.env |= Standin(reader.folder, 2).env


@pytest.fixture
def four_gpus(reader):
    reader.env |= Standin(reader.folder, 4, nvlinks="switch").env


@pytest.fixture
def jobs_that_must_succeed(reader):
    with own_queue(Path(reader.env["RINGWAY_STATE_DIR"])) as queue:
        yield
        assert {job.state for job in queue.jobs()} == {"succeeded"}


@pytest.fixture
def nccl_log(reader):
    lines = ["# Collective test starting: all_reduce_perf"]
    for n in range(8):
        lines.append(f"# Rank {n} Group 0 Pid 7 on box device {n} [0x1b] NVIDIA H100 80GB HBM3")
    for size in (2**10, 2**20, 2**30):
        microseconds = 20 + size / 250e3
        rate = size / microseconds / 1e3
        figures = f"{microseconds:.2f} {rate:.2f} {1.75 * rate:.2f} 0"
        lines.append(f"{size} {size // 4} float sum -1 {figures} {figures}")
    reader.save("all_reduce_perf.log", "\n".join([*lines, "# Avg bus bandwidth : 1.0\n"]))


@pytest.fixture(scope="module")
def two_hosts():
    hosts.require()
    with hosts.Cluster() as cluster:
        one, two, _ = cluster.pair(None)
        cluster.add_host_name(two, one.name, one.ip)
        yield one, two


@pytest.fixture
def ringway(capsys):
    """Runs the command in this process, and gives its exit code, stdout and stderr."""

    def call(arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            dispatch(arguments)
        return ending.value.code or 0, *capsys.readouterr()

    return call


@every_page
def test_blocks_have_a_language_and_files_are_used(page):
    for at, block in enumerate(page.blocks):
        assert block.language in LANGUAGES, f"{block} needs a fence, with a known language"
        if block.file:
            later = [other.code for other in page.blocks[at + 1 :] if other.language != "text"]
            assert block.file in "".join(later), f"nothing runs or reads {block}"
        if block.place != "here":
            assert block.language == "sh", f"{block} cannot run on test hosts"


@pages_with(lambda block: block.place == "here" and block.language != "text")
def test_blocks_run(page, reader, ringway, request):
    for name in NEEDS.get(page.name, []):
        request.getfixturevalue(name)
    blocks = [block for block in page.blocks if block.place == "here"]
    with mock.patch.dict(os.environ, reader.env, clear=True):
        for block in blocks:
            if block.file:
                reader.save(block.file, block.code)
            elif block.language == "sh":
                reader.type_in(block)
            elif block.language == "console":
                check_session(block, ringway)
            elif block.language == "python" and not block.is_for_ranks:
                exec(compile(block.program, block.page, "exec"), {"__name__": "__main__"})
    if for_ranks := [block for block in blocks if block.is_for_ranks]:
        if any("import torch" in block.code for block in for_ranks):
            # Its store listens on every interface, and each rank takes seconds to load DDP.
            reader.run_as_one_job(for_ranks, 1, request.getfixturevalue("two_hosts")[0].enter)
        else:
            reader.run_as_one_job(for_ranks, 2)


def check_session(block, ringway):
    command, *shown = block.code.splitlines(keepends=True)
    assert command.startswith("$ ringway "), f"{block} must be one command and its output"
    code, out, err = ringway(shlex.split(command)[2:])
    pattern = "".join(r"(?:.*\n)*" if line == "...\n" else re.escape(line) for line in shown)
    assert (code, err) == (0, ""), block
    assert re.fullmatch(pattern, out), f"{block} now prints:\n{out}"


@pages_with(lambda block: block.place == "hosts")
def test_blocks_run_on_two_hosts(page, reader, two_hosts):
    reader.save("train.py", "import ringway; assert ringway.init().allreduce(1) == 2")
    for block in page.blocks:
        if block.place == "hosts":
            reader.type_in_on_each(block, two_hosts)


def test_every_command_that_is_not_run_is_listed():
    scripts = [(page, block.script) for page in PAGES for block in page.blocks]
    lines = [(page, line) for page, script in scripts for line in TOOL.findall(script)]
    assert {(page.name, " ".join(line.split()[:2])) for page, line in lines} == set(NOT_RUN)


@pytest.fixture
def check(ringway, monkeypatch, pytestconfig, tmp_path):
    """Checks a script's commands without running them. A mention may leave arguments out."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(TyperCommand, "invoke", lambda self, context: None)
    monkeypatch.syspath_prepend(ROOT)

    def check_ringway(arguments, is_mention):
        if arguments[0].startswith("-"):  # such as --install-completion, which acts when parsed
            assert arguments[0] in re.findall(r"-[-\w]+", ringway(["--help"])[1])
            return
        # A number does for any variable, and for a placeholder such as FILE.
        words = [re.sub(r"^(\$.*|[A-Z_]+(\.\.\.)?)$", "1", word) for word in arguments]
        code, _, err = ringway([word for word in words if word not in ("…", "...", "[options]")])
        is_partial = re.search(r"Missing (argument|option)|requires an arg|^Commands:", err, re.M)
        assert code == 0 or (is_mention and is_partial), f"ringway {shlex.join(arguments)}\n{err}"

    def check_pytest(arguments):
        for word in arguments:
            if word.startswith("--"):
                pytestconfig.getoption(word.partition("=")[0])  # it raises for an unknown one
            elif word.startswith("tests/"):
                assert any(ROOT.glob(word)), word

    def check_make(target, setting="ARGS="):
        assert re.search(rf"^{target}:", (ROOT / "Makefile").read_text(), re.M), target
        arguments = shlex.split(setting.removeprefix("ARGS="))
        if target == "test":
            check_pytest(arguments)
        elif target == "bench" and arguments:
            from benchmarks.__main__ import parse_arguments

            monkeypatch.setattr(sys, "argv", ["benchmarks", *arguments])
            parse_arguments()

    def check_script(script, is_mention=False):
        for words in commands(script):
            match words:
                case ["make", *rest]:
                    check_make(*rest)
                case ["pytest", *rest]:
                    check_pytest(rest)
                case ["pip", "install", requirement]:
                    check_requirement(requirement)
            for at, word in enumerate(words):
                if word == "ringway" and words[at + 1 :]:
                    check_ringway(words[at + 1 :], is_mention)
                elif word.startswith("examples/"):
                    assert (ROOT / word).exists(), word

    return check_script


def check_requirement(requirement):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    place, *extras = re.findall(r"[^][,]+", requirement)
    assert place == ".", "the package is not on PyPI"
    assert set(extras) <= set(project["optional-dependencies"])


@every_page
def test_commands_parse(page, check):
    for block in page.blocks:
        check(block.script)
    for span in page.spans:
        if re.match(r"(\w+=\S+ )*(ringway|make|pytest|pip|srun|salloc|zcat) ", span):
            check(span, is_mention=True)


def test_the_examples_in_help_texts_parse(ringway, check):
    unread = [[]]
    for command in unread:
        code, text, _ = ringway([*command, "--help"])
        assert code == 0
        examples = re.search(r"^ *Examples?:\n((?:.+\n)+)", text, re.M)
        assert examples, f"`ringway {' '.join(command)} --help` has no example"
        check(examples[1])
        listed = text.partition("\nCommands:\n")[2].partition("\n\n")[0]
        unread += [[*command, name] for name in re.findall(r"^  (\S+)", listed, re.M)]
    assert ["simulate", "flows"] in unread


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_says_how_to_run_it(path, check):
    (command,) = re.findall(rf"^ +(ringway run .*examples/{path.name}.*)", path.read_text(), re.M)
    check(command)


@pytest.mark.parametrize(
    "script",
    [
        "ringway rnu",
        "ringway run train.py",
        "id=$(ringway submit --gups 1 -- true)",
        "true | RINGWAY_TIMEOUT=1 ringway topo --nodes many",
        "ringway run -n 2 -- ringway doctor --jsno",
        "ringway run -n 2 examples/absent.py",
        "make tset",
        "pip install '.[absent]'",
    ],
)
def test_a_wrong_command_would_be_noticed(script, check):
    with pytest.raises(AssertionError):
        check(script)


@every_page
def test_links_lead_somewhere(page):
    anchors = {other.path: other.anchors for other in PAGES}
    for link in page.links:
        if not link.startswith("https://"):
            file, _, anchor = link.partition("#")
            target = Path(os.path.normpath(page.path.parent / file)) if file else page.path
            assert target.exists(), link
            assert target.is_relative_to(ROOT), link
            assert not anchor or anchor in anchors[target], link


def test_the_readme_leads_to_every_page():
    readme, *manual = PAGES
    assert {f"docs/{page.name}" for page in manual} <= set(readme.links)
