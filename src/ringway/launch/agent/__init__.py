"""The agent: the process on each node that starts, watches and stops a job's ranks.

An agent has a session of its own, so a signal to the launcher's process group does not reach it.
It is a subreaper, so every process that a rank starts remains its descendant, daemons too. It
never blocks on a reader, so it can always end the job.

    base.Agent                      the event loop, signals and reaping of every agent program
      job.JobRunner                 one job of `ringway run` on this node: GPUs, cores, signals
        worker_group.WorkerGroup    the state machine that starts and stops the ranks

`launch.agent_main` runs a launcher's job. `launch.multinode.agent` and `launch.queue_agent` build
the other three agent programs from the same parts.
"""
