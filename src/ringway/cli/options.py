"""Options that `topo` and `simulate` share, and loading the topology that they name."""

from typing import Annotated, Any

import typer

from ringway import topology
from ringway.cli.output import print_stderr, printable, refuse
from ringway.topology.presets import PRESETS

TopologyOption = Annotated[
    str | None,
    typer.Option(
        "--topology",
        metavar="FILE_OR_PRESET",
        help=f"A file that `ringway topo` reads, or one of {', '.join(PRESETS)}.",
    ),
]
NodesOption = Annotated[
    int | None, typer.Option("--nodes", metavar="K", help="A cluster of K such hosts.")
]
GenerationOption = Annotated[
    str | None,
    typer.Option(
        "--generation",
        metavar="NAME",
        help="The GPUs' generation, which sets NVLink's rate: volta, h100, ...",
    ),
]
PcieOption = Annotated[int | None, typer.Option("--pcie", metavar="N", help="The PCIe generation.")]
NvswitchOption = Annotated[
    bool | None,
    typer.Option(
        "--nvswitch/--no-nvswitch",
        help="Whether NVLinks go to a switch, or from GPU to GPU.",
        show_default=False,
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def optional(metavar: str, meaning: str) -> Any:
    """Return an option whose default the help does not show."""
    return typer.Option(metavar=metavar, help=meaning, show_default=False)


def load_topology(
    source: str,
    nodes: int | None = None,
    generation: str | None = None,
    pcie: int | None = None,
    nvswitch: bool | None = None,
) -> topology.Topology:
    """Load a topology and print its warnings. A bad one ends the command with a usage error."""
    try:
        found = topology.load(
            source, nodes=nodes, generation=generation, pcie=pcie, nvswitch=nvswitch
        )
    except ValueError as error:
        refuse(error)
    print_warnings(found)
    return found


def print_warnings(found: topology.Topology) -> None:
    for warning in found.warnings:
        print_stderr(f"warning: {printable(warning)}")
