"""PyTorch's own tests of a backend. docs/pytorch.md says why a few need Gloo."""

import json
import subprocess
import sys
from pathlib import Path

RUNNER = Path(__file__).with_name("torch_suite.py")
NEED_GLOO = {
    "test_get_backend",
    "test_monitored_barrier_gloo",
    "test_monitored_barrier_gloo_rank_0_timeout",
    "test_monitored_barrier_gloo_subgroup",
}


def run_suite(name, folder):
    """How many tests passed, and the reports of those that failed."""
    done = subprocess.run([sys.executable, RUNNER, name, folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    outcomes = json.loads((folder / "outcomes.json").read_text())
    failures = {test: text for test, text in outcomes.items() if text not in ("passed", "skipped")}
    return list(outcomes.values()).count("passed"), failures


def test_under_its_own_name_the_backend_fails_none(tmp_path):
    passed, failures = run_suite("ringway", tmp_path)
    assert failures == {}
    assert passed >= 66


def test_with_the_name_checks_opened_it_fails_only_what_needs_gloo(tmp_path):
    passed, failures = run_suite("gloo", tmp_path)
    assert {test: text for test, text in failures.items() if test not in NEED_GLOO} == {}
    assert passed >= 86
