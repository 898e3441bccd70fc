"""Keeps a job's connections from using up the open files that the program itself may have."""

import resource


def reserve_descriptors(count: int) -> None:
    """Raise the soft limit on open files by `count`, or as far as the hard limit allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + count, hard), hard))
