"""The code of the ranks. The peers' environments hold only NumPy and mpi4py, so import no more."""
