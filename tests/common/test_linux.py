"""The system calls that conda's Pythons lack."""

import os
import select
import subprocess
from pathlib import Path

import pytest

from ringway import linux


@pytest.fixture(autouse=True)
def without_them(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.delattr(os, "pidfd_open", raising=False)


def test_a_memfd_holds_data_and_is_not_inherited():
    with os.fdopen(linux.memfd_create("test"), "r+b", buffering=0) as memory:
        memory.write(b"data")
        assert os.pread(memory.fileno(), 9, 0) == b"data"
        assert not os.get_inheritable(memory.fileno())


def test_a_pidfd_tells_of_the_exit():
    child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    with child, os.fdopen(linux.pidfd_open(child.pid)) as process:
        assert not select.select([process], [], [], 0)[0]
        child.stdin.close()
        assert select.select([process], [], [], 60)[0]
    with pytest.raises(ProcessLookupError):
        linux.pidfd_open(child.pid)


def test_nothing_else_asks_os_for_them():
    for path in Path(linux.__file__).parent.rglob("*.py"):
        if path.name != "linux.py":
            assert "os.memfd_create" not in path.read_text(), path
            assert "os.pidfd_open" not in path.read_text(), path
