"""Helpers that all plots share. matplotlib is imported on first use."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ringway.text import printable
from ringway.units import format_size

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Curve(NamedTuple):
    """One line of a plot of time and bus bandwidth over size."""

    label: str
    seconds: Mapping[int, float]  # by size
    bus_factor: float
    style: str = ".-"


def literal(text: str) -> str:
    """Escape a label so that it is drawn as it is. matplotlib takes "$...$" for a formula."""
    return printable(text).replace("$", r"\$")


@contextmanager
def drawing(path: Path, title: str, width: float, height: float) -> "Iterator[Figure]":
    """Yield a figure of that size in inches, and save it afterwards, which may raise OSError."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width, height), layout="constrained")
    figure.suptitle("\n".join(map(literal, textwrap.wrap(printable(title), int(10 * width)))))
    yield figure
    figure.savefig(path, dpi=120)


def draw_by_size(figure: "Figure", curves: Iterable[Curve]) -> None:
    """Draw the time on the left, and the bus bandwidth on the right."""
    from matplotlib.ticker import FuncFormatter, LogLocator

    time, bandwidth = figure.subplots(1, 2, sharex=True)
    for label, seconds, factor, style in curves:
        if sizes := sorted(filter(None, seconds)):  # the size axis is logarithmic
            time.plot(sizes, [seconds[size] * 1e6 for size in sizes], style, label=label)
            bandwidth.plot(sizes, [size / seconds[size] * factor / 1e9 for size in sizes], style)
    time.set(ylabel="Time per call (µs)", yscale="log")
    bandwidth.set(ylabel="Bus bandwidth (GB/s)", ylim=(0, None))
    time.set_xscale("log", base=2)
    time.xaxis.set_major_locator(LogLocator(base=2, numticks=8))
    time.xaxis.set_major_formatter(FuncFormatter(lambda size, _: format_size(round(size))))
    for axes in (time, bandwidth):
        axes.set_xlabel("Size")
        axes.grid(alpha=0.3)
    figure.legend(loc="outside right center")
