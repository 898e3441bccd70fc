"""The user's side of the queue: submitting jobs, waiting for them and reading their logs."""
