"""Draws every algorithm's prediction, and what was measured."""

from pathlib import Path

from ringway.plots import Curve, draw_by_size, drawing
from ringway.simulate.collective.logs import Log
from ringway.simulate.collective.operations import bus_factor, collective_named
from ringway.simulate.collective.prediction import Prediction


def save_plot(prediction: Prediction, log: Log | None, title: str, path: Path) -> None:
    factor = bus_factor(collective_named(prediction.operation), prediction.ranks)
    curves = []
    for name, results in prediction.algorithms.items():
        seconds = {result.bytes: result.seconds for result in results}
        curves.append(Curve(name, seconds, factor, ".--" if "hierarchical" in name else ".-"))
    if log:
        curves.append(Curve("measured", log.seconds, factor, "kx"))
    with drawing(path, title, 13, 4.8) as figure:
        draw_by_size(figure, curves)
