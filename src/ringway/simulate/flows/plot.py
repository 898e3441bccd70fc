"""Draws when the flows ran, and the busiest links."""

from pathlib import Path
from typing import TYPE_CHECKING

from ringway.plots import drawing, literal
from ringway.simulate.flows.running import FlowsReport
from ringway.simulate.parts import State
from ringway.units import format_seconds

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DRAWN = 1000  # the most flows to draw; beyond that, an even sample
_NAMED = 30
_LINKS = 15


def save_plot(report: FlowsReport, path: Path) -> None:
    title = f"{len(report.flows):,} flows in {format_seconds(report.seconds)}"
    with drawing(path, title, 12, 5.5) as figure:
        flows, links = figure.subplots(1, 2, width_ratios=(2, 1))
        _draw_flows(flows, report)
        _draw_links(links, report)


def _draw_flows(axes: "Axes", report: FlowsReport) -> None:
    step = len(report.flows) // _DRAWN + 1
    bars: dict[tuple[str, str], list[tuple[int, float, float]]] = {}
    for row in range(0, len(report.flows), step):
        flow = report.flows[row]
        began = flow.ended if flow.began is None else flow.began
        if began > flow.start:
            bars.setdefault(("waiting", "0.8"), []).append((row, flow.start, began))
        kind = ("under way", "C0") if flow.state is State.FINISHED else ("did not finish", "C3")
        bars.setdefault(kind, []).append((row, began, flow.ended))
    width = min(14, max(0.5, 230 * step / max(len(report.flows), 1)))
    for (label, color), spans in bars.items():
        rows, starts, ends = zip(*spans, strict=True)
        axes.hlines(rows, starts, ends, color=color, linewidth=width, label=label)
        # A mark keeps short flows visible.
        axes.plot(ends, rows, "|", color=color, markersize=max(width, 2))
    if len(report.flows) <= _NAMED:
        axes.set_yticks(range(len(report.flows)), [_short(flow.name) for flow in report.flows])
    axes.set(xlabel="Time", ylabel="Flow" if step == 1 else f"Flow (one in {step})")
    axes.set_ylim(len(report.flows) - 0.5, -0.6)
    axes.xaxis.set_major_formatter(lambda seconds, _: format_seconds(seconds))
    axes.grid(axis="x", alpha=0.3)
    if bars:
        for handle in axes.legend(loc="upper right").get_lines():
            handle.set_linewidth(6)


def _draw_links(axes: "Axes", report: FlowsReport) -> None:
    busiest = [link for link in report.links if link.use is not None][:_LINKS]
    axes.barh(range(len(busiest)), [100 * (link.use or 0) for link in busiest])
    axes.set_yticks(range(len(busiest)), [_short(link.name) for link in busiest])
    axes.set(xlabel="Use of the busiest links (%)", xlim=(0, 100), ylim=(_LINKS - 0.5, -0.6))
    axes.grid(axis="x", alpha=0.3)


def _short(name: str) -> str:
    return literal(name[:40])
