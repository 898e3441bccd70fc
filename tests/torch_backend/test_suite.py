"""PyTorch's own tests of a backend. docs/pytorch.md says why a few need Gloo."""

import json
import subprocess
import sys

import pytest

from tests import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.torch]

RUNNER = ROOT / "tests/support/torch_suite.py"
NEED_GLOO = {
    "test_get_backend",
    "test_monitored_barrier_gloo",
    "test_monitored_barrier_gloo_rank_0_timeout",
    "test_monitored_barrier_gloo_subgroup",
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """By the backend's name and the test: passed, skipped, or the report of a failure."""
    folder = tmp_path_factory.mktemp("suite")
    done = subprocess.run([sys.executable, "-P", RUNNER, folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads((folder / "outcomes.json").read_text())


def failures(outcomes):
    return {test: text for test, text in outcomes.items() if text not in ("passed", "skipped")}


def passes(outcomes):
    return list(outcomes.values()).count("passed")


def test_under_its_own_name_the_backend_fails_none(outcomes):
    assert failures(outcomes["ringway"]) == {}
    assert passes(outcomes["ringway"]) >= 66


def test_with_the_name_checks_opened_it_fails_only_what_needs_gloo(outcomes):
    failed = failures(outcomes["gloo"])
    assert {test: text for test, text in failed.items() if test not in NEED_GLOO} == {}
    assert passes(outcomes["gloo"]) >= 86
