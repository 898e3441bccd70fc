"""Reads the text of `nvidia-smi topo -m`, as people paste it."""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from ringway.files import FileError
from ringway.topology.cpus import parse_cpu_list
from ringway.topology.graph import Topology
from ringway.topology.matrix import from_matrix
from ringway.topology.model import Device, DeviceKind

# This matches terminal styles, even if their ESC was dropped or spelt out, and Markdown's markup.
_DECORATION = re.compile(r"(?:\x1b|\^\[|\\e|\\033|\\x1b|[\ufffd\u241b])?\[[\d;]{0,12}[mK]|[|*`]")
_LABEL = re.compile(r"X|NV[1-9]\d?|PIX|PXB|PHB|NODE|SYS|SOC")
_GLUED_NAME = re.compile(rf"^(\S*\d)({_LABEL.pattern})(?= |$)")
_GPU = re.compile(r"GPU\d+")
_NEXT_NAME = re.compile(r"mlx\d_(?:bond_)?\d+|\D+\d*")
_AFFINITY_COLUMN = re.compile(r"CPU ?Aff|NUMA ?Aff|GPU ?NUMA", re.IGNORECASE)
_NUMBERS = re.compile(r"\d{1,4}(-\d{1,4})?(,\d{1,4}(-\d{1,4})?)*")
_PEER_ACCESS = {"OK", "NS", "CNS", "GNS", "TNS", "DR", "U"}  # the labels of `topo -p2p`
_MAX_DEVICES = 256


class _Line(NamedTuple):
    number: int
    words: list[str]


class _Row(NamedTuple):
    """A device's row in the matrix. `rest` holds the cells after its labels."""

    number: int
    name: str
    labels: list[str]
    rest: list[str]


def looks_like_smi(text: str) -> bool:
    return any(_GPU.match(line.words[0]) for line in _lines(text))


def read_smi(
    text: str,
    path: str,
    *,
    generation: str | None = None,
    pcie: int | None = None,
    nvswitch: bool | None = None,
) -> Topology:
    """Read the first table in the text. Raises FileError."""
    lines = list(_lines(text))
    starts = [at for at in range(len(lines)) if _is_header(lines[at : at + 2])]
    if not starts:
        first = next((line.number for line in lines if _GPU.match(line.words[0])), None)
        raise FileError(
            path, "the header of `nvidia-smi topo -m` (GPU0 GPU1 ...) is missing", first
        )
    header = " ".join(lines[starts[0]].words)
    names, *columns = _AFFINITY_COLUMN.split(header)
    rows = _rows(lines[starts[0] :], names.replace(" ", ""), path)
    rows = [_without_remark(row, len(rows), len(columns)) for row in rows]
    _check_labels(rows, path)
    _check_last_row(rows, path, ended=rows[-1].number <= text.count("\n"))

    legend = {line.words[0][:-1]: line.words[1] for line in lines if len(line.words) == 2}
    devices = list(_devices(rows, len(columns), legend, path))
    labels = {
        (device.name, other.name): "SYS" if label == "SOC" else label
        for device, row in zip(devices, rows, strict=True)
        for other, label in zip(devices, row.labels, strict=True)
    }
    assumptions = []
    old_driver = len(columns) == 1
    if old_driver and generation is None and not any("NV" in each for each in labels.values()):
        generation = "volta"
        assumptions.append("The GPUs are taken to be volta, since the table is an old driver's.")
    return from_matrix(
        devices,
        labels,
        nvswitch=nvswitch,
        generation=generation,
        pcie=pcie,
        name=path,
        assumptions=assumptions,
        warnings=[
            f"Only the first table is read, not the one on line {lines[at].number}."
            for at in starts[1:2]
        ],
    )


def _lines(text: str) -> Iterator[_Line]:
    """Yield the lines that hold more than decoration, split into words."""
    lines = [
        " ".join(_DECORATION.sub(" ", line).split()).lstrip("># ") for line in text.split("\n")
    ]
    prefix = 0  # how many words a logger, or `srun --label`, puts before every line
    for number, line in enumerate(lines, 1):
        if " GPU0" in line and _AFFINITY_COLUMN.search(line) and not _GPU.match(line):
            title, _, rest = line.partition(" GPU0")
            line, prefix = f"GPU0{rest}", len(title.split())
            if "".join(lines[number : number + 1]).split()[prefix : prefix + 1] != ["GPU0"]:
                prefix = 0  # only the header has the prefix
        elif prefix:
            line = " ".join(line.split()[prefix:])
        if line.strip("-:=+ "):
            yield _Line(number, _GLUED_NAME.sub(r"\1 \2", line).split())


def _is_header(lines: list[_Line]) -> bool:
    words, below = lines[0].words, lines[-1].words
    if not _GPU.match(words[0]) or any(map(_LABEL.fullmatch, words)):
        return False
    if _AFFINITY_COLUMN.search(" ".join(words)):
        return True
    return below[:2] == [words[0], "X"] and not _PEER_ACCESS.intersection(below)


def _rows(lines: list[_Line], names: str, path: str) -> list[_Row]:
    """Return the rows below the header `lines[0]`.

    `names` is the header's device names without spaces. The rows show where each name ends.
    """
    rows: list[_Row] = []
    for number, (name, *cells) in lines[1:]:
        size = next((at for at, cell in enumerate(cells) if not _is_word(cell)), len(cells))
        is_row = "X" in cells[:size] and name != "X" and not name.endswith(":")
        if not names and not (is_row and size > 1 and all(map(_LABEL.fullmatch, cells[:size]))):
            break
        if any(row.name == name for row in rows):
            raise FileError(path, f"there is a second row for {name}", number)
        if not names:
            raise FileError(path, f"{name} has a row, but no column in the header", number)
        if not names.startswith(name) or names[len(name) :][:1].isdigit():
            cause = (
                f"the row for {_next_name(names)} is missing; this line starts with {name[:40]!r}"
            )
            raise FileError(path, cause, number)
        if len(rows) == _MAX_DEVICES:
            raise FileError(path, f"a host can have at most {_MAX_DEVICES} devices", number)
        names = names.removeprefix(name)
        rows.append(_Row(number, name, cells[:size], cells[size:]))
    if names:
        cause = f"the table is cut off before the row for {_next_name(names)}"
        raise FileError(path, cause, lines[-1].number)
    return rows


def _without_remark(row: _Row, count: int, columns: int) -> _Row:
    """Drop any text after the row's `count` labels and its `columns` of affinity."""
    extra = row.labels[count:]
    has_affinity = columns and _GPU.fullmatch(row.name)
    if extra and not has_affinity and not _LABEL.fullmatch(extra[0]):
        return row._replace(labels=row.labels[:count], rest=[])
    cells = takewhile(lambda cell: cell == "N/A" or cell[0].isalnum(), row.rest[:columns])
    return row._replace(rest=list(cells))


def _is_word(cell: str) -> bool:
    return cell != "N/A" and not cell[0].isdigit()


def _next_name(names: str) -> str:
    match = _NEXT_NAME.match(names)
    return (match[0] if match else names)[:40]


def _check_labels(rows: list[_Row], path: str) -> None:
    for at, row in enumerate(rows):
        for label in row.labels:
            if not _LABEL.fullmatch(label):
                cause = f"{label[:40]!r} is not one of X, NV#, PIX, PXB, PHB, NODE and SYS"
                raise FileError(path, cause, row.number)
        if len(row.labels) != len(rows):
            cause = f"the row for {row.name} should have {len(rows)} labels, not {len(row.labels)}"
            raise FileError(path, cause, row.number)
        if row.labels[at] != "X" or row.labels.count("X") > 1:
            raise FileError(path, f"{row.name} must have X in its own column only", row.number)
        for other, label in zip(rows[:at], row.labels, strict=False):
            if label != other.labels[at]:
                cause = (
                    f"{row.name} to {other.name} is {label},"
                    f" but line {other.number} has {other.labels[at]} for the way back"
                )
                raise FileError(path, cause, row.number)
            if "NV" in label and not (_GPU.fullmatch(row.name) and _GPU.fullmatch(other.name)):
                cause = f"{row.name} to {other.name} is {label}, but only GPUs have NVLinks"
                raise FileError(path, cause, row.number)


def _check_last_row(rows: list[_Row], path: str, *, ended: bool) -> None:
    """Raise FileError if the last row is cut off.

    Affinity cells may be empty, so a short row that has a line end does not prove that.
    """
    *others, last = rows
    if not others or not _GPU.fullmatch(last.name):
        return
    short = all(len(last.rest) < len(row.rest) for row in others)
    usual_end = all(len(row.rest) == 3 and row.rest[-1] == "N/A" for row in others)
    if (short and not ended) or (usual_end and "N/A" not in last.rest):
        raise FileError(path, f"the row for {last.name} is cut off", last.number)


def _devices(rows: list[_Row], columns: int, legend: dict[str, str], path: str) -> Iterator[Device]:
    nics = 0
    for row in rows:
        cpus, numa = _affinities(row, columns, path)
        if _GPU.fullmatch(row.name):
            yield Device(row.name.lower(), DeviceKind.GPU, numa=numa, cpus=cpus)
        else:
            model = "".join(filter(str.isprintable, legend.get(row.name, row.name)))
            yield Device(f"nic{nics}", DeviceKind.NIC, numa=numa, cpus=cpus, model=model)
            nics += 1


def _affinities(row: _Row, columns: int, path: str) -> tuple[tuple[int, ...], int | None]:
    cells = row.rest
    if 0 < len(cells) < columns and cells[0].isdecimal():
        cells = ["N/A", *cells]  # the CPU cell is empty when the job may use none of those cores
    cpus, numa = (*cells[:columns], "N/A", "N/A")[:2]
    for cell in (cpus, numa):
        ranges = re.findall(r"(\d{1,4})-(\d{1,4})", cell)
        backwards = any(int(first) > int(last) for first, last in ranges)
        if cell != "N/A" and (backwards or not _NUMBERS.fullmatch(cell)):
            cause = f"the affinity {cell[:40]!r} of {row.name} is not a list like 0-23,48-71"
            raise FileError(path, cause, row.number)
    # "0,2-9" is a node and those of its GPUs' memory. "0-1" means that the driver cannot tell.
    node = numa.partition(",")[0]
    cores = {core for part in set(cpus.split(",")) for core in parse_cpu_list(part)}
    return tuple(sorted(cores)), int(node) if node.isdecimal() else None
