"""What becomes of the output of real ranks."""

import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.support.launcher import TIMEOUT, Lab, read_until, wait_until


@pytest.fixture
def lab(tmp_path):
    with Lab(tmp_path) as lab:
        yield lab


FLOOD = """
    touch(f"started{rank}")
    while True:
        os.write(1, b"flood\\n" * 10000)
"""


def test_lines_are_whole_tagged_in_order_and_on_their_stream(lab):
    body = """
        for i in range(2000):
            print("out", rank, i)  # unbuffered, this is six writes
        sys.stderr.write("no newline")
    """
    result = lab.run(3, body)
    lines = result.stdout.splitlines()
    assert len(lines) == 6000
    for rank in range(3):
        own = [line for line in lines if line.startswith(f"[{rank}]")]
        assert own == [f"[{rank}] out {rank} {i}" for i in range(2000)]
    assert sorted(result.stderr.splitlines(True)) == [f"[{r}] no newline\n" for r in range(3)]


def test_long_lines_stay_whole(lab):
    result = lab.run(2, "print(str(rank) * 3_000_000)")
    assert sorted(result.stdout.splitlines()) == [f"[{r}] " + str(r) * 3_000_000 for r in (0, 1)]


def test_without_tags_one_ranks_bytes_pass_unchanged(lab):
    result = lab.run(1, "sys.stdout.buffer.write(bytes(range(256)) * 999)", "--no-tag", text=False)
    assert result.stdout == bytes(range(256)) * 999


def test_a_prompt_is_shown_before_it_is_answered(lab):
    job = lab.start(1, "print('hello', input('name? '))", stdin=subprocess.PIPE)
    assert read_until(job.stdout.fileno(), b"name? ") == b"[0] name? "
    assert job.communicate(b"you\n", TIMEOUT)[0] == b"hello you\n"


def test_a_blocked_reader_holds_the_ranks_back_but_not_a_signal(lab):
    job = lab.start(2, FLOOD)
    wait_until(lambda: len(list(lab.folder.glob("started*"))) == 2)
    time.sleep(0.7)
    assert max(process.memory_info().rss for process in lab.processes()) < 100e6
    job.terminate()
    assert job.wait(TIMEOUT) == 143
    assert not lab.processes()


def test_a_slow_reader_loses_nothing(lab):
    job = lab.start(2, "print('line\\n' * 20000, end=''); touch(f'done{rank}')")
    wait_until(lambda: len(list(lab.folder.glob("done*"))) == 2)
    time.sleep(0.3)
    out, _ = job.communicate(timeout=TIMEOUT)
    assert sorted(out.splitlines()) == [b"[0] line"] * 20000 + [b"[1] line"] * 20000


def test_a_reader_that_leaves_ends_the_job_quietly(lab):
    job = lab.start(2, FLOOD)
    read_until(job.stdout.fileno(), b"flood")
    job.stdout.close()
    assert job.wait(TIMEOUT) == 128 + signal.SIGPIPE
    assert job.stderr.read() == b""
    assert not lab.processes()


def test_a_full_disk_is_reported(lab):
    with Path("/dev/full").open("w") as full:
        result = lab.run(1, "print('text')", stdout=full)
    assert result.returncode == 1
    assert "No space left" in result.stderr
