"""`ringway simulate flows`."""

import sys
from collections import Counter
from typing import Annotated

import msgspec
import typer

from ringway.cli import options, saving
from ringway.cli.output import complain, print_table, refuse
from ringway.cli.progress import progress
from ringway.simulate import FlowsReport, StuckError, run_flows
from ringway.simulate.admission import WhenFull
from ringway.simulate.flows.plot import save_plot
from ringway.simulate.flows.running import FlowResult
from ringway.units import format_rate, format_seconds, parse_seconds

_FLOWS = 40  # the most flows that the table shows
_LINKS = 10


def flows(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="JSON or CSV, or - for standard input.")
    ],
    topology: options.TopologyOption = None,
    nodes: options.NodesOption = None,
    generation: options.GenerationOption = None,
    pcie: options.PcieOption = None,
    nvswitch: options.NvswitchOption = None,
    when_full: Annotated[
        WhenFull | None,
        typer.Option(help="What a flow does when its destination has no memory for it."),
    ] = None,
    retry_delay: Annotated[
        str | None, typer.Option(metavar="TIME", help="Between two tries; 1s by default.")
    ] = None,
    json: options.JsonOption = False,
    plot: saving.PlotOption = None,
    trace: saving.TraceOption = None,
) -> None:
    """Say when flows finish that share links, max-min fairly.

    A JSON file has links, and flows with paths over them. With --topology, flows may have a source
    and a destination instead, and the file may be a CSV of source, destination, size and start.
    The exit code is 1 if a flow can never finish.

    \b
    Examples:
      ringway simulate flows flows.csv --topology dgx-h100 --nodes 4
      echo '{"links": {"a": {"bandwidth": "100Gb/s", "latency": "5us"}},
             "flows": [{"size": "1GiB", "path": ["a"]}]}' | ringway simulate flows -
    """
    if topology is None and (nodes, generation, pcie, nvswitch) != (None,) * 4:
        refuse("--nodes, --generation, --pcie and --nvswitch go with --topology")
    saving.check_outputs(plot, trace, file, topology)
    hardware = None
    if topology is not None:
        hardware = options.load_topology(topology, nodes, generation, pcie, nvswitch)
    try:
        delay = None if retry_delay is None else parse_seconds(retry_delay)
        with progress("flows") as show:
            report = run_flows(
                file, hardware, when_full=when_full, retry_delay=delay, progress=show
            )
    except ValueError as error:
        refuse(error)
    except StuckError as error:
        complain(error)
        sys.exit(1)
    if not json:
        _show(report)
    elif sys.stdout is not None:
        # Msgspec is many times faster than `json`, which matters for a million flows.
        sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    if plot:
        with saving.writing(plot):
            save_plot(report, plot)
    if trace:
        with saving.writing(trace):
            report.write_trace(trace)


def _show(report: FlowsReport) -> None:
    if not report.flows:
        print("There are no flows.")
        return
    shown = report.flows
    if len(shown) > _FLOWS:
        shown = sorted(shown, key=lambda flow: flow.ended)[-_FLOWS:]
        print(f"The last {_FLOWS} to end, of {len(report.flows):,} flows (--json has all):")
    right = ("size", "start", "began", "finish", "mean rate")
    print_table(("flow", "route", *right, "state"), map(_row, shown), right=right)
    if report.links:
        print(f"\nThe busiest of {len(report.links):,} links:" if report.links[_LINKS:] else "")
        rows = [
            (link.name, _bytes(link.bytes), link.use and f"{link.use:.1%}")
            for link in report.links[:_LINKS]
        ]
        print_table(("link", "carried", "use"), rows, right=("carried", "use"))
    states = Counter(flow.state.replace("-", " ") for flow in report.flows)
    counts = ", ".join(f"{count:,} {state}" for state, count in states.most_common())
    print(f"\nAfter {format_seconds(report.seconds)}: {counts}")


def _row(flow: FlowResult) -> list[object]:
    ends = flow.source and flow.destination and f"{flow.source} to {flow.destination}"
    times = [
        None if t is None else format_seconds(t) for t in (flow.start, flow.began, flow.finish)
    ]
    took = flow.finish - flow.began if flow.finish and flow.began is not None else 0
    rate = format_rate(flow.size / took) if took else None
    return [flow.name, ends or " ".join(flow.path), _bytes(flow.size), *times, rate, flow.state]


def _bytes(count: float) -> str:
    """Format bytes to four digits, in the decimal units of the rates beside them."""
    return format_rate(count).removesuffix("/s")
