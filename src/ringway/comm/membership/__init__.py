"""Who is still a member of a group: what `agree` and `heal` do once a plain vote has failed.

`consensus` is the protocol, as a pure state machine, `admission` is a replacement's part in it, and
`notes` are its messages. `evidence` says which lost peers are proven to have ended. The `manager`
joins every group's consensus to the engine. The `membership_thread` is the thread that keeps it, so that a
rank answers while it computes.
"""
