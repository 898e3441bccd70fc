"""Running a keeper on each of several machines, through the engine that the user already has.

    owner --- courier --- srun, or a Ray actor --- porter --- the keeper
      |          '------------ lifeline -------------'            |
      '------------------------- stream --------------------------'

The owner holds a `carrier.Carrier`, which starts a *courier* on its machine. That process deals
with the engine, so the engine's signals, threads and log lines stay out of the owner, and it
outlives the owner for as long as it takes to give all back. The engine starts a *porter* on each
node. It dials the courier twice, and proves each time that it knows the secret: one connection
becomes the keeper's standard input and is handed to the owner, and the other carries heartbeats.
"""
