"""Groups of ranks and their calls. This package checks arguments, calls the native engine, and
turns the engine's faults into errors.

Start with `job` (`init`, and exit) and `group` (the calls). `bootstrap` brings the ranks together,
and `membership` decides who is in a group after a failure.
"""
