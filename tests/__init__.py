"""ringway's tests. Their folders mirror the source; docs/testing.md has the rest."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
DATA = ROOT.parent / "shared/data"  # real files from outside; tests that lack them are skipped
