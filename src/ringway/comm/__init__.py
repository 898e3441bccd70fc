"""Groups of ranks, and how the ranks of a job find each other."""
