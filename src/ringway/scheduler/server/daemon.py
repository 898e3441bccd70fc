"""The server's process: it cuts its ties to whoever started it, and makes sure that it is alone."""

import os
import resource
import traceback
from contextlib import suppress
from pathlib import Path

from ringway import settings
from ringway.control import framing
from ringway.launch.queue_agent import daemon
from ringway.scheduler import database
from ringway.scheduler.client.arguments import OWN_VARIABLES
from ringway.scheduler.protocol import Done, Failed, Serve
from ringway.scheduler.records import QueueError
from ringway.scheduler.state_dir import StateDir, explained

_PATIENCE = 30.0  # seconds for the last server to leave
_DESCRIPTORS = 16384  # each `wait` takes one


def main() -> None:
    _undo_binding()
    starter: framing.Channel[Serve] = framing.Channel(daemon.detach(), Serve)
    try:
        serve = starter.receive()
    except EOFError:
        return
    home = StateDir(Path(os.fsdecode(serve.folder)))
    daemon.log_errors_to(home.log)
    os.environ[settings.STATE_VARIABLE] = str(home.root)  # it may have been relative
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _DESCRIPTORS)), hard))
    try:
        with explained("the server cannot start"):
            if (lock := daemon.lock(home.server_lock, _PATIENCE, home.is_served)) is None:
                _tell(starter, Done())
                return
            if not home.database.exists():
                database.create(home.database, _last_logged_job(home))
            from ringway.scheduler.server.server import Server

            server = Server(home, lock, serve)
    except Exception as error:
        if not isinstance(error, QueueError):
            traceback.print_exc()
            error = QueueError(f"the server cannot start: {error!r}; see {home.log}")
        _tell(starter, Failed.by(error))
        os._exit(1)
    _tell(starter, Done())
    server.run(starter.socket)
    os._exit(0)  # sooner than by freeing each of 100,000 jobs


def _tell(starter: framing.Channel[Serve], answer: Done | Failed) -> None:
    with suppress(OSError):
        starter.send(answer)


def _undo_binding() -> None:
    """Take the CPUs and cards that the user allowed, and not those of one thread or one rank.

    The starter's main thread has them, or if it is part of a job, its first ancestor outside.
    """
    with suppress(OSError):
        os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))
    signs = {settings.JOB_VARIABLE, settings.QUEUED_VARIABLE}
    if signs.isdisjoint(os.environ):
        return
    import psutil

    with suppress(psutil.Error, OSError):
        for ancestor in psutil.Process().parents():
            if signs.isdisjoint(outside := ancestor.environ()):
                # A queue's agent binds its main thread to one CPU.
                masks = [os.sched_getaffinity(thread.id) for thread in ancestor.threads()]
                os.sched_setaffinity(0, set().union(*masks))
                os.environ.pop("CUDA_VISIBLE_DEVICES", None)
                if "CUDA_VISIBLE_DEVICES" in outside:
                    os.environ["CUDA_VISIBLE_DEVICES"] = outside["CUDA_VISIBLE_DEVICES"]
                break
    for name in OWN_VARIABLES:
        os.environ.pop(name, None)


def _last_logged_job(home: StateDir) -> int:
    """A database that replaces a damaged one must not give new jobs the old ones' logs."""
    names = (path.name for path in home.agent.glob("logs/*"))
    return max((int(name) for name in names if name.isdecimal()), default=0)
