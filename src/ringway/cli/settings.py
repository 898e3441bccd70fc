"""`ringway settings`: shows the settings in force."""

import math
import os
import shutil
import textwrap
from typing import Annotated

import typer

from ringway.cli.output import print_json, printable, refuse
from ringway.settings import TABLE, Address, Settings, load, variable


def settings(
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show each setting's value, where that comes from, and what else it may be.

    An argument of ringway.init() beats the variable RINGWAY_<NAME>, which beats the default.

    \b
    Example:
      RINGWAY_TIMEOUT=30 ringway settings
    """
    try:
        chosen = load({})
    except ValueError as error:
        refuse(error)
    if json:
        print_json({"settings": [_entry(name, chosen) for name in TABLE]})
    else:
        print("\n\n".join(_paragraph(name, chosen) for name in TABLE))


def _paragraph(name: str, chosen: Settings) -> str:
    """Format one setting as a paragraph. A table's six columns would not fit a terminal."""
    about = TABLE[name]
    source = f"from {variable(name)}" if _source(name) == "environment" else "default"
    details = (about.help, f"Default: {Settings().show(name)}. Range: {about.values.allowed}.")
    width = min(shutil.get_terminal_size().columns, 100)
    lines = [
        textwrap.indent(textwrap.fill(text, max(width - 4, 20), break_on_hyphens=False), "    ")
        for text in details
    ]
    return "\n".join([f"{name} = {printable(chosen.show(name))}  ({source})", *lines])


def _entry(name: str, chosen: Settings) -> dict[str, object]:
    def plain(value: object) -> object:
        if value is not None and (TABLE[name].values.secret or isinstance(value, Address)):
            return TABLE[name].values.show(value)
        return None if value == math.inf else value  # JSON has no infinity

    return {
        "name": name,
        "variable": variable(name),
        "value": plain(getattr(chosen, name)),
        "source": _source(name),
        "default": plain(getattr(Settings(), name)),
        "range": TABLE[name].values.allowed,
        "help": TABLE[name].help,
    }


def _source(name: str) -> str:
    return "environment" if os.environ.get(variable(name), "").strip() else "default"
