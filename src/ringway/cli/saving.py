"""The options `--plot` and `--trace`, and the checks on the files that they write."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from ringway.cli.output import refuse

PlotOption = Annotated[
    Path | None, typer.Option("--plot", metavar="FILE", help="Also draw a .png, .svg or .pdf.")
]
TraceOption = Annotated[
    Path | None,
    typer.Option("--trace", metavar="FILE", help="Also write a timeline that Perfetto opens."),
]


def check_outputs(plot: Path | None, trace: Path | None, *inputs: str | Path | None) -> None:
    """Refuse, before the work, files that cannot be written or that are among the `inputs`."""
    if plot:
        _check_plot(plot)
    if plot and plot == trace:
        refuse("--plot and --trace need a file each")
    for path in filter(None, (plot, trace)):
        with writing(path):
            if not path.parent.is_dir():
                refuse(f"cannot write {str(path)!r}: there is no folder {str(path.parent)!r}")
            if path.is_dir():
                refuse(f"cannot write {str(path)!r}: it is a folder")
            # Path.exists may raise, and what is wrong with an input is for its reader to say.
            read = [one for one in inputs if one and os.path.exists(one)]  # noqa: PTH110
            if path.exists() and any(map(path.samefile, read)):
                refuse(f"cannot write {str(path)!r}: it is an input")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OSError into a usage error that names the path."""
    try:
        yield
    except OSError as error:
        refuse(f"cannot write {str(path)!r}: {error.strerror}")


def _check_plot(path: Path) -> None:
    if find_spec("matplotlib") is None:
        refuse("a plot needs matplotlib: pip install 'ringway[plot]'")
    from matplotlib.backend_bases import FigureCanvasBase

    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        refuse(f"cannot plot to {str(path)!r}; end the name with .png, .svg or .pdf")
