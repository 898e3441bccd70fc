"""The agent: the one process on a machine that starts a job's ranks and sees to their end.

It has a session of its own, so whatever kills its owner's process group spares it. It is a
subreaper, so every process that a rank starts remains its descendant, daemons too. And it never
waits for a reader, so it is always free to end the job.

`main` serves one job for as long as its owner lives. `ringway.launch.queue_agent` serves many.
"""
