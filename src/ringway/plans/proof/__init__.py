"""The parts of the checker: the `task`, the `numbered` steps, `static` checks, and the `run`."""
