"""Simulates users' own flows: from a JSON or CSV file to a scenario, and on to a report."""
