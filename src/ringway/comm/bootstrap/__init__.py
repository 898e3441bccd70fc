"""From the start of a process to a running engine: identity, rendezvous and shared memory."""
