"""From the start of a process to a running engine.

1. `identity` works out which rank of which job this process is. It uses `detection` to read the
   launcher's variables, and `children` to tell a rank from the processes that the rank has started.
2. The identity includes the endpoint at which rank 0 listens. The basic kinds are in `endpoints`;
   `master`, `srun` and `store` have those for PyTorch's variables, Slurm and key-value stores.
3. All ranks connect to that endpoint for the `rendezvous`.
4. Through it, `startup` compares their settings, sets up shared memory and TCP, and starts the
   engine.
"""
