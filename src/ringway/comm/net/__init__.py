"""Which network interfaces connect two hosts."""
