"""Runs an agent on each of several machines, through a cluster backend: Slurm or Ray.

    client --- backend driver --- srun, or a Ray actor --- node shim --- agent
      |              '---------- control connection ----------'            |
      '------------------------------ stream ------------------------------'

The *client* is a job's coordinator or a queue's server. Its `BackendClient` starts a *backend
driver* on the same machine. That process makes all calls to Slurm or Ray, which keeps their
signals, threads and log lines out of the client. It outlives the client for as long as it takes to
give the nodes back.

Slurm or Ray starts a *node shim* on each node. The shim makes two authenticated connections to the
backend driver. The *control connection* carries heartbeats. The *stream* becomes the agent's
standard input, and the backend driver passes its other end to the client.
"""
