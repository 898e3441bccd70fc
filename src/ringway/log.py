"""The debug log: with `RINGWAY_LOG=debug`, a line on standard error for each change of state.

`logging` is imported only then, since it would slow the start of every process.
"""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from logging import Logger

_logger: "Logger | None" = None


def enable() -> None:
    """Print the debug lines of this process from now on."""
    global _logger
    import logging

    if _logger is None:
        line = "ringway %(asctime)s.%(msecs)03d pid %(process)d %(module)s: %(message)s"
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter(line, "%H:%M:%S"))
        _logger = logging.Logger("ringway", logging.DEBUG)  # outside the program's logger tree
        _logger.addHandler(handler)


def debug(message: str, *arguments: object) -> None:
    """Log `message % arguments` under the name of the calling module. Never pass a secret."""
    if _logger is not None:
        _logger.debug(message, *arguments, stacklevel=2)


if os.environ.get("RINGWAY_LOG", "").strip().lower() == "debug":
    enable()
