"""Plots a sweep's results."""

from pathlib import Path

from ringway.bench.operations import OPERATIONS
from ringway.bench.results import Result
from ringway.bench.sweep import Sweep
from ringway.plots import Curve, draw_by_size, drawing


def check_plottable(sweep: Sweep) -> None:
    if not any(any(sweep.counts(operation)) for operation in sweep.operations):
        raise ValueError("there is nothing to plot by size: no call would move any data")


def save_plot(sweep: Sweep, results: list[Result], path: Path) -> None:
    curves = [
        Curve(
            name,
            {result.bytes: result.seconds for result in results if result.operation == name},
            OPERATIONS[name].bus_factor(sweep.ranks),
        )
        for name in sweep.operations
    ]
    with drawing(path, f"ringway bench -n {sweep.ranks}, {sweep.dtype}", 13, 4.8) as figure:
        draw_by_size(figure, curves)
