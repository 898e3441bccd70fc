"""What runs in the ranks. The peers' environments hold only NumPy and mpi4py, so import no more."""
