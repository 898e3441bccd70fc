"""What hardware there is, and how much of it this process may use."""
