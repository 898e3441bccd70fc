"""How ringway's own processes start and talk: framing, the event loop and authentication.

The claim of a rank (`claims`, with `launchers` and `ancestry`) is here too, because every
`import ringway` runs it, also in processes that must not load `comm`.
"""
