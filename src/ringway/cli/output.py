"""How the commands print."""

import sys
from contextlib import suppress
from typing import NoReturn

USAGE_ERROR = 2


def tell(message: str) -> None:
    """Print on stderr, if there still is one: the terminal may have gone, or the pipe's reader."""
    if sys.stderr is not None:
        with suppress(OSError):
            print(message, file=sys.stderr, flush=True)


def refuse(reason: object) -> NoReturn:
    """End the command because it was used wrongly."""
    tell(f"ringway: {reason}")
    sys.exit(USAGE_ERROR)


def show_warning(message: Warning | str, *where: object, **more: object) -> None:
    """For `warnings.showwarning`. Our own file and line would mean nothing to the user."""
    tell(f"warning: {message}")


def print_json(document: object) -> None:
    import json

    print(json.dumps(document, indent=2, allow_nan=False))
