"""How ringway's own processes start and talk: framing, the event loop and authentication."""
