"""Running an agent on each of several machines, through the engine that the user already has.

    owner --- backend driver --- srun, or a Ray actor --- node shim --- the agent
      |          '------------ lifeline -------------'            |
      '------------------------- stream --------------------------'

The owner holds a `backend.Backend`, which starts a *backend driver* on its machine. That process deals
with the engine, so the engine's signals, threads and log lines stay out of the owner, and it
outlives the owner for as long as it takes to give all back. The engine starts a *node shim* on each
node. It dials the backend driver twice, and proves each time that it knows the secret: one connection
becomes the agent's standard input and is handed to the owner, and the other carries heartbeats.
"""
