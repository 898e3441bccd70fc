"""Run one Python job on many processes, with collectives faster than MPI."""
