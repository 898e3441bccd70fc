"""Parses Slurm's node lists, and the variables that it gives the tasks of a step."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ringway.comm.bootstrap import ports

_MAX_NODES = 1 << 20
_SPECIAL_STEPS = 0xFFFFFFF0  # ids from here up are those of the batch script and salloc's shell

_NAME = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*\])+")
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")


def expand_nodes(text: str) -> list[str]:
    """The names in a list such as "gpu[01-03,7],a[1-2]b[3-4]", in Slurm's order."""
    names: list[str] = []
    try:
        if _NAME.sub("", text).replace(",", "").strip():
            raise ValueError("its brackets do not match")
        for pattern in _NAME.findall(text):
            parts = _BRACKETS.split(pattern)  # every second one was in brackets
            choices = [_numbers(part) if n % 2 else [part] for n, part in enumerate(parts)]
            if len(names) + math.prod(map(len, choices)) > _MAX_NODES:
                raise ValueError("it is too long")
            names += map("".join, itertools.product(*choices))
    except ValueError as error:
        raise ValueError(f"{text[:200]!r} is not a list of Slurm's nodes: {error}") from None
    return names


def _numbers(text: str) -> list[str]:
    """Expand ranges: "08-10,7" gives 08, 09, 10 and 7."""
    numbers: list[str] = []
    for item in text.split(","):
        if not (match := _RANGE.fullmatch(item)):
            raise ValueError(f"{item[:40]!r} is no number or range")
        if not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise ValueError(f"the range {item} runs backwards")
        if len(numbers) + len(span) > _MAX_NODES:
            raise ValueError("it is too long")
        numbers += (str(number).zfill(len(match[1])) for number in span)
    return numbers


class Step(NamedTuple):
    """A job step: the tasks that one call of srun has started."""

    id: str  # as Slurm's commands take it: "1234.0"
    name: str  # unique among steps, and different after the job is requeued
    nodes: Sequence[str]
    reserved_ports: Sequence[int] = ()

    def ports(self) -> list[int]:
        """The ports at which the step's rank 0 may listen, in order."""
        reserved = self.reserved_ports[: ports.CANDIDATES]
        return list(dict.fromkeys([*reserved, *ports.derive(self.name)]))


def is_task(environ: Mapping[str, str]) -> bool:
    """Whether these are the variables of a task of srun. A batch script has SLURM_PROCID too."""
    step = environ.get("SLURM_STEP_ID", "")
    return "SLURM_PROCID" in environ and step.isdecimal() and int(step) < _SPECIAL_STEPS


def read_step(environ: Mapping[str, str]) -> Step:
    """The step that a task's variables describe."""
    if not (nodes := expand_nodes(environ.get("SLURM_STEP_NODELIST", ""))):
        raise ValueError("srun has started this process, but SLURM_STEP_NODELIST names no node")
    step = f"{environ.get('SLURM_JOB_ID', '')}.{environ['SLURM_STEP_ID']}"
    cluster, attempt = environ.get("SLURM_CLUSTER_NAME", ""), environ.get("SLURM_RESTART_COUNT", 0)
    try:
        reserved = [int(port) for port in _numbers(environ.get("SLURM_STEP_RESV_PORTS", ""))]
    except ValueError:  # most sites reserve none
        reserved = []
    usable = [port for port in reserved if 0 < port < 1 << 16]
    return Step(step, f"{cluster} {step} {attempt}", nodes, usable)
