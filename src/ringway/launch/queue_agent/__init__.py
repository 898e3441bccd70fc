"""An agent that serves all of a queue's jobs on one machine, and outlives the queue's server.

The scheduler uses `link`, `messages`, `logs`, `address` and `daemons`. The rest is the agent's
side, which starts and ends ranks with the parts in `ringway.launch.agent`.
"""
