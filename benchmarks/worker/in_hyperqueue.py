"""Prints how long HyperQueue takes. Its own Python runs this: `tasks|chain COUNT CORES FOLDER`."""

import os
import sys
import time
from pathlib import Path

from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig

QUIET = {"stdout": None, "stderr": None}  # or it would make two files for each task


def main(kind, count, cores, folder):
    job, tasks = Job(default_workdir=folder), []
    for _ in range(count - 1):
        tasks.append(
            job.program(["/bin/true"], deps=tasks[-1:] if kind == "chain" else (), **QUIET)
        )
    # `wait_for_jobs` looks only once a second, so the last task leaves its time on a file.
    job.program(["/bin/touch", "done"], deps=tasks[-1:] if kind == "chain" else tasks, **QUIET)

    client = LocalCluster(str(folder), WorkerConfig(cores)).client()
    warm_up = Job(default_workdir=folder)
    warm_up.program(["/bin/true"], **QUIET)
    client.wait_for_jobs([client.submit(warm_up)])

    began = time.time()
    client.wait_for_jobs([client.submit(job)])
    print((folder / "done").stat().st_mtime - began, flush=True)
    os._exit(0)  # its threads ignore requests to end


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4]))
