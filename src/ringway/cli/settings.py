"""`ringway settings`."""

import math
import os
from typing import Annotated

import typer

from ringway.cli.output import print_json, print_table, refuse
from ringway.settings import TABLE, Settings, load, variable


def settings(
    json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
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
        headings = ("Setting", "Value", "Source", "Default", "Range", "Meaning")
        print_table(headings, [_row(name, chosen) for name in TABLE])


def _row(name: str, chosen: Settings) -> tuple[str, ...]:
    about, default = TABLE[name], Settings().show(name)
    return name, chosen.show(name), _source(name), default, about.values.allowed, about.help


def _entry(name: str, chosen: Settings) -> dict[str, object]:
    def plain(value: object) -> object:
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
