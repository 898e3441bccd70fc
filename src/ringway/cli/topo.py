"""`ringway topo`."""

from typing import Annotated

import typer

from ringway.cli import options, saving
from ringway.cli import topo_report as report
from ringway.cli.output import print_json, refuse
from ringway.topology import cluster, discover, load
from ringway.topology.plot import save_plot
from ringway.topology.presets import PRESETS
from ringway.topology.tour import gpu_ring


def topo(
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="[FILE or PRESET]",
            help=f"A file, - for standard input, or one of {', '.join(PRESETS)}.",
            show_default=False,
        ),
    ] = None,
    generation: options.GenerationOption = None,
    pcie: options.PcieOption = None,
    nvswitch: options.NvswitchOption = None,
    nodes: options.NodesOption = None,
    json: options.JsonOption = False,
    plot: saving.PlotOption = None,
) -> None:
    """Show how GPUs, NICs and CPUs are linked, and the ring whose slowest link is fastest.

    With no argument it shows this machine. A file is the text of `nvidia-smi topo -m`, NCCL's XML
    or a cluster's TOML. What neither the file nor an option says is assumed, and that is printed.

    \b
    Examples:
      ringway topo
      nvidia-smi topo -m | ringway topo - --generation h100
      ringway topo dgx-a100 --nodes 16 --plot cluster.png
    """
    if source is None and (generation, pcie, nvswitch) != (None, None, None):
        refuse("--generation, --pcie and --nvswitch are for a file or a preset; name one")
    saving.check_outputs(plot, None, source)
    try:
        if source is not None:
            found = load(source, generation=generation, nodes=nodes, pcie=pcie, nvswitch=nvswitch)
        else:
            found = discover() if nodes is None or nodes == 1 else cluster(discover(), nodes)
    except ValueError as error:
        refuse(error)
    ring = gpu_ring(found)
    if json:
        print_json(report.document(found, ring))
    else:
        report.show(found, ring)
    options.print_warnings(found)
    if plot:
        with saving.writing(plot):
            save_plot(found, ring, plot, report.headline(found))
