"""The measurements of `ringway bench`. Sizes and bandwidths are counted as nccl-tests counts them.

`sweep` says what to measure and `job` starts the ranks, which run `measure` on the `calls`.
"""
