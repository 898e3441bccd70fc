"""What a job's owner makes of its agent's report."""

import signal
from dataclasses import dataclass

from ringway.errors import Error
from ringway.launch.cause import cause_despite_survival, describe, first_cause
from ringway.launch.messages import RankExit, Report, signal_name
from ringway.launch.output import Printer


class LaunchError(Error):
    """The ranks could not be started."""


@dataclass(frozen=True)
class Outcome:
    """How a job ended."""

    exit_code: int
    rank: int | None = None  # the first cause, if a rank failed
    summary: str = ""  # for the caller to print on stderr; empty if there is nothing to say
    signal: int | None = None  # that ended the job from outside, such as SIGINT


def judge(report: Report, survive: bool, printer: Printer, received: int | None) -> Outcome:
    """`received` is the signal that the owner has passed on, if any."""
    if report.refusal is not None:
        raise LaunchError(report.refusal)
    if not survive:
        cause = first_cause(report.endings, report.blame)
    else:  # an interrupted job has no survivors, which is no fault of the ranks that it had lost
        cause = None if received or report.signal else cause_despite_survival(report)
    number = received or report.signal
    # A signal to all processes may end a rank before its agent has heard of that signal.
    if cause is not None and not (number and cause.ending.exit_code == 128 + number):
        ending = cause.ending
        summary = describe(cause, printer.tails.buried(ending.rank, ending.incarnation))
        return Outcome(ending.exit_code or 1, ending.rank, summary, received)
    if received is None and isinstance(printer.error, BrokenPipeError):
        return Outcome(128 + signal.SIGPIPE)  # quietly, as any program does before `| head`
    if received is None and printer.error is not None:
        return Outcome(1, summary=f"ringway: cannot write the job's output: {printer.error}")
    if number is not None:
        summary = f"ringway: the job was ended by {signal_name(number)}."
        return Outcome(128 + number, summary=summary, signal=number)
    return Outcome(0)


def agent_lost(status: int) -> Outcome:
    ending = RankExit(-1, status)
    summary = f"ringway: the job failed: its agent process {ending.how}."
    return Outcome(ending.exit_code or 1, summary=summary)
