"""Draws a serving run: its times, its busiest links and its memory."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ringway.plots import drawing, literal
from ringway.simulate.serving.results import LABELS, Result, distinct
from ringway.units import GiB

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SHORTEST = 1e-6  # where a time of 0 is drawn on the logarithmic axis
_LINKS = 8


def save_plot(result: Result, path: Path, title: str) -> None:
    with drawing(path, title, 12, 7.5) as figure:
        panels = (_draw_distributions, _draw_over_time, _draw_links, _draw_memory)
        for draw, axes in zip(panels, figure.subplots(2, 2).flat, strict=True):
            draw(axes, result)
            axes.grid(alpha=0.3)
        if curves := len(figure.axes[0].lines):
            figure.legend(loc="outside lower center", ncols=curves)


def _draw_distributions(axes: "Axes", result: Result) -> None:
    least = []
    for name, each in result.times().items():
        ordered = np.sort(each[~np.isnan(each)])
        if (positive := ordered[ordered > _SHORTEST]).size:
            least.append(np.percentile(positive, 1))
            shares = np.linspace(0, 100, ordered.size + 1)
            steps = np.maximum(np.append(ordered[0], ordered), _SHORTEST)
            axes.step(steps, shares, where="post", label=LABELS[name])
    if least:
        axes.set_xscale("log")
        axes.set_xlim(left=min(least) / 2)
    axes.set(xlabel="Time (s)", ylabel="Requests within it (%)", ylim=(0, 101))


def _draw_over_time(axes: "Axes", result: Result) -> None:
    waits = result.times()["second_token"]
    axes.plot(result.requests.arrival, waits, ".", markersize=3, rasterized=True)
    axes.set(xlabel="Arrival (s)", ylabel="Time to second token (s)", ylim=(0, None))


def _draw_links(axes: "Axes", result: Result) -> None:
    busiest = distinct(result.links)[:_LINKS]
    names = [literal(link.name) + f"\nand {more} like it" * bool(more) for link, more in busiest]
    axes.barh(range(len(busiest)), [100 * link.utilisation for link, _ in busiest])
    axes.set_yticks(range(len(busiest)), names)
    axes.invert_yaxis()
    axes.set_xlabel("Mean use of the busiest links (%)")


def _draw_memory(axes: "Axes", result: Result) -> None:
    moments, held = result.memory_held()
    axes.step(moments, held / GiB, where="post", linewidth=0.8)
    capacity = result.setup.decode_memory * len(result.setup.decode_machines) / GiB
    axes.set(xlabel="Time (s)", ylabel=f"Decode memory held (GiB of {capacity:.4g})")
    axes.set_ylim(bottom=0)
