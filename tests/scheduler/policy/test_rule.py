"""The policy against the known cases, and against exhaustive search.

RINGWAY_TEST_CASES=20000 tries that many random cases.
"""

import json
import os
import random
from collections import Counter

import pytest

from ringway.scheduler.policy import gaps, planner
from ringway.scheduler.policy.amounts import Demand, fixed
from tests import DATA
from tests.oracles import exhaustive_policy as exhaustive

CASES = DATA / "scheduler-cases.json"
needs_cases = pytest.mark.skipif(not CASES.exists(), reason="the known cases are absent")


def demand(amounts):
    return Demand.of(fixed(amounts))


@needs_cases
def test_known_cases():
    for case in json.loads(CASES.read_text())["cases"]:
        started = Counter(start.job for start in exhaustive.queue_of(case).round(0))
        counts = [started[job] for job in range(len(case["jobs"]))]
        assert counts == case["expect"]["started"], case["name"]


@needs_cases
def test_known_gaps():
    for case in json.loads(CASES.read_text())["gaps"]:
        gap = gaps.empty_gap(tuple(map(demand, case["high"])), demand(case["worker"]))
        assert gap.fit(demand(case["low"])) == case["gap"], case


@pytest.mark.parametrize("part", range(4))
def test_random_cases_get_the_best_legal_plan(part):
    for seed in range(part, int(os.environ.get("RINGWAY_TEST_CASES", "300")), 4):
        exhaustive.check(exhaustive.random_case(random.Random(seed)))


def test_windows_give_legal_plans_and_better_the_greedy_one(monkeypatch):
    monkeypatch.setattr(planner, "_AT_ONCE", 2)
    monkeypatch.setattr(planner, "_WINDOW", 2)
    violation, violations, better = planner.Problem.violation, [], 0
    monkeypatch.setattr(
        planner.Problem, "violation", lambda *plan: violations.append(violation(*plan))
    )
    for seed in range(300):
        case = exhaustive.random_case(random.Random(seed))
        if len(case["workers"]) > 2:
            rule = exhaustive.Rule(case)
            solved, first = (exhaustive.choices_of(case, rule, deadline=d) for d in (None, 0))
            assert rule.legal(solved), case
            assert rule.value(solved) >= rule.value(first)
            better += rule.value(solved) > rule.value(first)
    assert better
    assert not any(violations)


def test_a_gap_with_too_many_mixes_errs_on_the_small_side():
    variants = tuple(demand({"cpus": cpus, "memory": 10 * cpus + 1}) for cpus in (2, 3, 5, 7, 11))
    gap = gaps.empty_gap(variants, demand({"cpus": 4096, "memory": 10_000}))
    assert 0 <= gap.fit(demand({"cpus": 1})) <= 4096 - 90 * 11
