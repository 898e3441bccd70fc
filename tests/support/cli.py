"""Runs the `ringway` command in the test's own process, which saves starting one."""

import warnings

import pytest

from ringway.cli import main


def call(capture, *arguments):
    """Return the command's exit code, stdout and stderr. `capture` is `capsys` or `capfd`."""
    with warnings.catch_warnings(), pytest.raises(SystemExit) as ending:  # `main` sets their hook
        main([*map(str, arguments)])
    return ending.value.code, *capture.readouterr()
