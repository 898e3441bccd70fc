"""The simulator against an exact-fraction solver and SimGrid, on seeded random cases."""

import random

import numpy as np
import pytest

from benchmarks import simulation as bench
from ringway.simulate import load_flows, run_flows
from tests.oracles.exact_flows import solve
from tests.support import hosts

pytestmark = pytest.mark.slow

FEATURES = ["priorities", "dependencies", "delays", "changes", "limits", "preemption", "cancelling"]


def random_case(seed, features, decades=1.0, most=14):
    """Sizes and rates are spread over so many `decades`, about a scale that varies too."""
    rng = random.Random(seed)
    rate, second = 10 ** rng.uniform(0, 12), 10 ** rng.uniform(-7, 4)

    def spread():
        return 10 ** rng.uniform(-decades / 2, decades / 2)

    def chance(feature, odds=0.3):
        return feature in features and rng.random() < odds

    def times(count):
        return sorted(rng.uniform(0, 8 * second) for _ in range(count))

    links = {}
    for name in "abcdefg"[: rng.randint(1, 7)]:
        latency = rng.choice([0, 0.1 * second * spread()])
        link = links[name] = {"bandwidth": rate * spread(), "latency": latency}
        if chance("delays"):
            link["shared"] = False
        if chance("limits", 0.5):
            link["limit"] = rng.randint(1, 3)
        if chance("changes", 0.5):
            slow, fail, restore = times(3)
            link["changes"] = [{"at": slow, "bandwidth": rate * spread()}]
            link |= {"fail": [fail], "restore": [restore]}

    count = rng.randint(1, most)
    order = rng.sample(range(count), count)  # so that some wait for later ones, but in no cycle
    flows = []
    for number in range(count):
        path = rng.choices(list(links), k=rng.randint(1, 3))
        start = rng.choice([0, *times(1)])
        flow = {"size": rate * second * spread(), "path": path, "start": start}
        if "priorities" in features:
            flow["priority"] = rng.randint(-1, 1)
        if chance("dependencies", 0.5) and (earlier := order[: order.index(number)]):
            flow["after"] = rng.sample(earlier, min(len(earlier), rng.randint(1, 2)))
        if chance("preemption"):
            moments = times(4)
            flow |= {"preempt": moments[::2], "resume": moments[1::2]}
        if chance("cancelling", 0.1):
            flow["cancel"] = times(1)[0]
        flows.append(flow)
    return {"links": links, "flows": flows}


def assert_exact(case):
    finishes = np.array([flow.finish for flow in run_flows(case).flows], float)  # None is NaN
    np.testing.assert_allclose(finishes, np.array(solve(case), float), 1e-6, err_msg=str(case))


@pytest.mark.parametrize("feature", [None, *FEATURES])
def test_each_feature_agrees_with_exact_fractions(feature):
    for seed in range(40):
        assert_exact(random_case(seed, [feature]))


@pytest.mark.parametrize("decades", [0, 1, 4, 9])
def test_all_features_together_agree_with_exact_fractions(decades):
    for seed in range(60):
        assert_exact(random_case(seed, FEATURES, decades))


def test_links_with_many_flows_agree_with_exact_fractions():
    for seed in range(6):
        assert_exact(random_case(seed, ["priorities", "delays"][: seed % 3], most=60))


def with_memory(case, seed):
    rng = random.Random(seed)
    largest = max(flow["size"] for flow in case["flows"])
    for flow in case["flows"]:
        flow |= {"destination": "gpu", "hold": rng.choice([0, flow["start"]])}
    return case | {
        "memories": {"gpu": 2 * largest + 2},
        "when_full": ["wait", "retry", "fail"][seed % 3],
        "retry_delay": largest / case["links"]["a"]["bandwidth"],
    }


@pytest.mark.parametrize("seed", range(30))
def test_nothing_is_overdrawn_and_all_is_given_back(seed):
    case = with_memory(random_case(seed, FEATURES, most=25), seed)
    simulation = load_flows(case)
    ends = [flow.ended for flow in run_flows(case).flows]
    memory = simulation.memories["gpu"]
    for moment in np.linspace(0, max(ends), 20):
        simulation.run(until=moment)
        assert 0 <= memory.free <= memory.capacity
        for link in simulation.links.values():
            assert len(link.running) <= (link.limit or len(ends))
            rates = [flow.rate * flow.path.count(link) for flow in link.running]
            assert not link.shared or sum(rates) <= link.bandwidth * (1 + 1e-9)
    simulation.run()
    assert memory.free == memory.capacity
    for link in simulation.links.values():
        assert (link.free_bandwidth, link.running, link.waiting) == (link.bandwidth, [], [])
    # Stopping to inspect the simulation has changed no result.
    finishes = [flow.finish or np.nan for flow in run_flows(case).flows]
    np.testing.assert_allclose(simulation.finishes(), finishes, rtol=1e-9)


def test_a_run_repeats_to_the_bit():
    for seed in range(20):
        case = with_memory(random_case(seed, FEATURES, decades=0, most=30), seed)
        assert run_flows(case) == run_flows(case)


def simgrid_case(seed, chain):
    rng, count = np.random.default_rng(seed), 120
    return bench.Case(
        bandwidths=(10 ** rng.uniform(7, 11, 12)).tolist(),
        paths=[rng.choice(12, rng.integers(1, 5), replace=False).tolist() for _ in range(40)],
        path_of=rng.integers(40, size=count).tolist(),
        sizes=(10 ** rng.uniform(4, 10, count)).astype(int).tolist(),
        starts=(rng.uniform(0, 20, count) * rng.integers(2, size=count)).tolist(),
        latency=rng.uniform(0, 0.01, count).tolist(),
        chain=chain,
        unshared=(0, 1) if seed % 2 else (),
    )


def test_finish_times_agree_with_simgrid():
    if not bench.has_simgrid():
        hosts.skip("SimGrid is missing: apt-get install python3-simgrid")
    cases = [simgrid_case(seed, chain) for chain in (1, 4) for seed in range(4)]
    for case in [*cases, bench.ring_allreduce(8), bench.random_flows(1000, 0, hosts=32)]:
        np.testing.assert_allclose(bench.in_ringway(case)[0], bench.in_simgrid(case)[0], rtol=1e-6)
