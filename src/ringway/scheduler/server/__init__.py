"""The queue's server, which accepts requests, commits them and dispatches jobs to agents."""
