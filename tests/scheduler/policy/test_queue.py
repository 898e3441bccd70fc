"""The policy over many rounds: GPUs, gangs, holds, ageing, reasons and the deadline."""

import heapq
import itertools
import random
import threading
from collections import Counter

import pytest

from ringway.scheduler.policy import Place, Queue, Request, Start, planner, solver
from ringway.scheduler.policy import queue as queue_module


def ask(ranks=1, **amounts):
    return Request((amounts,), ranks)


def whole(nodes):
    return Request(({},), nodes=nodes)


def cluster(*nodes, **options):
    queue = Queue(**{"deadline": None} | options)
    for name, capacity in zip("abcdefgh", nodes, strict=False):
        queue.set_node(name, capacity)
    return queue


def run_on(queue, job, node, request):
    queue.resume(start := Start(job, 0, (Place(node, request.ranks),)), request)
    return start


def jobs(starts):
    return [start.job for start in starts]


@pytest.mark.parametrize(("share", "count"), [(0.6, 2), (0.4, 4), (1 / 3, 6), (1 / 6, 12)])
def test_a_share_never_spans_two_gpus(share, count):
    queue = cluster({"gpus": 2})
    queue.add(1, ask(gpus=share), 0, count=20)
    labels = Counter(start.places[0].shares for start in queue.round(0))
    assert list(labels.values()) == [count // 2] * 2


def test_shares_keep_whole_gpus_whole():
    queue = cluster({"gpus": 2})
    queue.add(1, ask(gpus=0.5), 0)
    (first,) = queue.round(0)
    queue.add(2, ask(gpus=0.25), 0)
    queue.add(3, ask(gpus=1), 0)
    starts = {start.job: start.places[0].shares for start in queue.round(0)}
    assert starts == {2: first.places[0].shares, 3: ()}


def test_shares_that_fit_only_one_way_all_start():
    queue = cluster({"gpus": 2})
    for job, share in enumerate([0.5, 0.4, 0.3, 0.3, 0.3, 0.2]):
        queue.add(job, ask(gpus=share), 0)
    assert len(queue.round(0)) == 6


def test_two_half_free_gpus_are_no_gpu():
    queue = cluster({"gpus": 2})
    for job in (1, 2):
        queue.resume(Start(job, 0, (Place("a", 1, (job,)),)), ask(gpus=0.5))
    queue.add(3, ask(gpus=1), 0)
    assert queue.round(0) == []
    assert "split over GPUs" in queue.why(3, 0)


def test_shares_in_a_gap_stay_on_the_gaps_gpus():
    queue = cluster({"cpus": 4, "gpus": 5})
    run_on(queue, 1, "a", ask(cpus=1))
    queue.add(2, ask(cpus=4, gpus=3), 0, priority=1)
    queue.add(3, ask(gpus=0.6), 0, count=5)
    assert jobs(queue.round(0)) == [3, 3]


def test_a_lost_gpu_gets_no_more_shares():
    queue = cluster({"gpus": 2})
    queue.add(1, ask(gpus=0.5), 0)
    (lost,) = queue.round(0)[0].places[0].shares
    queue.set_node("a", {"gpus": 1}, lost_shared=[lost])
    queue.add(2, ask(gpus=0.5), 0, count=3)
    labels = [start.places[0].shares[0] for start in queue.round(0)]
    assert len(labels) == 2
    assert lost not in labels


def test_a_gang_takes_one_node_if_it_can_and_else_one_group():
    queue = Queue()
    for name, group in zip("abc", "xyy", strict=True):
        queue.set_node(name, {"gpus": 4}, group=group)
    assert "room for only 8 in one group" in queue.refusal(ask(9, gpus=1))
    queue.add(1, ask(6, gpus=1), 0)
    (start,) = queue.round(0)
    assert start.places == (Place("b", 4), Place("c", 2))
    queue.add(2, ask(5, gpus=1), 0)
    assert queue.round(0) == []
    assert queue.why(2, 0).startswith("needs 5 ranks with 1 GPU each; there is room for 2")
    queue.set_node("d", {"gpus": 8})
    assert queue.round(0) == [Start(2, 0, (Place("d", 5),))]


def test_whole_nodes_take_nothing_else():
    queue = cluster({"cpus": 4}, {"cpus": 4})
    queue.add(1, Request(({"cpus": 1},), ranks=3, nodes=2), 0)
    (start,) = queue.round(0)
    assert start.places == (Place("a", 2), Place("b", 1))
    queue.add(2, ask(cpus=1), 0)
    assert queue.round(0) == []
    assert queue.why(2, 0) == "needs 1 CPU; worker a is taken whole by job 1"
    queue.finish(start)
    assert jobs(queue.round(0)) == [2]


def held_cluster():
    queue = cluster({"cpus": 4}, {"cpus": 4})
    other = run_on(queue, 1, "a", ask(cpus=2))
    last = run_on(queue, 2, "b", ask(cpus=3))
    queue.add(17, ask(cpus=4), 0, priority=1)
    assert (queue.round(0), queue.holds()) == ([], {})
    queue.add(3, ask(cpus=1), 0, count=100)
    assert jobs(queue.round(0)) == [3, 3]
    assert queue.holds() == {"b": 17}
    return queue, other, last


def test_a_hold_stays_on_its_node_until_it_is_served():
    queue, other, last = held_cluster()
    assert queue.why(3, 0) == "needs 1 CPU; worker b is held for job 17"
    assert queue.why(17, 0).endswith("worker b is held for it")
    queue.finish(other)
    assert {start.places[0].node for start in queue.round(0)} == {"a"}
    assert queue.holds() == {"b": 17}
    queue.finish(last)
    assert queue.round(0) == [Start(17, 0, (Place("b", 1),))]
    assert queue.holds() == {}


def test_a_hold_yields_to_a_more_urgent_job_only():
    queue, *_ = held_cluster()
    queue.add(4, ask(cpus=0.5), 0, priority=1)
    assert queue.round(0) == []
    queue.set_priority(4, 2)
    assert jobs(queue.round(0)) == [4]


def test_cancelling_frees_a_hold():
    queue, *_ = held_cluster()
    queue.cancel(17)
    assert jobs(queue.round(0)) == [3]


def wide_start(nodes, wide, priority, stream_priority, until):
    """Submit a wide job at time 100, amid more 1-CPU jobs than can run.

    Return when it starts, and when the jobs that were running at 100 end.
    """
    queue, choose = cluster(*[{"cpus": 4}] * nodes, ageing=300), random.Random(0)
    ends, ids, waiting, drained = [], itertools.count(1), 0, None
    for now in range(until):
        while ends and ends[0][0] <= now:
            queue.finish(heapq.heappop(ends)[2])
        for _ in range(4 * nodes - waiting):
            queue.add(next(ids), ask(cpus=1), now, stream_priority)
            waiting += 1
        if now == 100:
            queue.add(0, wide, now, priority)
            drained = max(end for end, _, _ in ends)
        for start in queue.round(now):
            if start.job == 0:
                return now, drained
            waiting -= 1
            heapq.heappush(ends, (now + choose.randint(7, 23), start.job, start))
    pytest.fail("the wide job starves")


WIDE = [(1, ask(cpus=4)), (3, ask(4, cpus=1)), (3, ask(7, cpus=1)), (3, whole(2))]


@pytest.mark.parametrize(("nodes", "wide"), WIDE)
def test_a_wide_job_does_not_starve(nodes, wide):
    started, drained = wide_start(nodes, wide, 1, 0, 200)
    assert started <= drained
    wide_start(nodes, wide, 0, 0, 200)
    started, _ = wide_start(nodes, wide, 0, 1, 600)
    assert started > 400


def test_an_array_that_is_served_never_outgrows_an_urgent_job():
    queue = cluster({"cpus": 1})
    queue.add(1, ask(cpus=1), 0, count=100_000)
    (start,) = queue.round(1e6)
    queue.add(2, ask(cpus=1), 1e6, priority=1)
    queue.finish(start)
    assert jobs(queue.round(1e6 + 60)) == [2]


def test_reasons():
    queue = cluster({"cpus": 8, "gpus": 4})
    run_on(queue, 3, "a", ask(gpus=2))
    queue.add(17, ask(4, gpus=1), 0, priority=1)
    queue.add(18, ask(gpus=1), 0)
    queue.add(19, ask(gpus=1), 0)
    queue.add(20, ask(cpus=1), 0)
    assert queue.why(20, 0) == "there is room for it in the next round"
    assert jobs(queue.round(0)) == [20]
    assert queue.why(17, 0) == "needs 4 GPUs; 2 are in use by job 3, and 2 are free"
    assert queue.why(18, 0) == "needs 1 GPU; 2 are held for job 17"
    assert queue.why(19, 0).endswith("; it is behind job 18 with the same request")


@pytest.mark.parametrize(
    ("request_", "reason"),
    [
        (ask(3, cpus=3), "needs 9 CPUs, and the worker has 8"),
        (ask(memory=2**31), "needs 2 GiB of memory, and the worker has 1 GiB"),
        (ask(fpgas=1), "needs 1 of fpgas, and no worker has any"),
        (ask(3, gpus=0.6), "no share may span two GPUs"),
        (ask(gpus=1.5), "a whole number or a share of one GPU"),
        (ask(cpus=float("nan")), "cpus must be a number"),
        (ask(cpus=1e-9), "at least 0.0001"),
        (ask(cpus=0), "must ask for some"),
        (ask(0, cpus=1), "ranks must be 1 or more"),
        (whole(2), "needs 2 whole workers; there is room for only 1"),
    ],
)
def test_refusals(request_, reason):
    assert reason in cluster({"cpus": 8, "gpus": 2, "memory": 2**30}).refusal(request_)


def test_a_late_solver_is_left_behind(monkeypatch):
    release, calls = threading.Event(), []
    monkeypatch.setattr(solver, "run_highs", lambda *_: calls.append(release.wait(60)))
    queue = cluster({"cpus": 4}, {"cpus": 4}, deadline=0.2)
    queue.add(1, ask(cpus=3), 0, count=9)
    queue.add(2, ask(cpus=2), 0, count=9)
    try:
        for _ in range(2):
            starts = queue.round(0)
            assert (jobs(starts), calls) == ([1, 1], [])
            for start in starts:
                queue.finish(start)
    finally:
        release.set()


def test_a_prompt_solver_betters_the_greedy_plan():
    queue = cluster({"cpus": 4}, {"cpus": 4}, deadline=60)
    queue.add(1, ask(cpus=3), 0, count=9)
    queue.add(2, ask(cpus=2), 0, count=9)
    assert jobs(queue.round(0)) == [2] * 4


def test_more_shapes_than_a_round_weighs_still_fill_the_cluster():
    queue = cluster({"cpus": 400, "memory": 10**9})
    for job in range(1000):
        queue.add(job, ask(cpus=1, memory=1 + job), 0, priority=job)
    assert sorted(jobs(queue.round(0))) == list(range(600, 1000))


def random_request(choose):
    def amounts():
        return {"cpus": choose.randint(1, 3), "gpus": choose.choice([0, 0, 0.3, 0.5, 0.6, 1, 2])}

    variants = tuple(amounts() for _ in range(choose.choice([1, 1, 2])))
    return Request(variants, choose.choice([1, 1, 1, 2, 5]), choose.choice([1] * 8 + [2]))


def audit(running, requests, capacities):
    """Assert that no node has given out more than it has."""
    for name, capacity in capacities.items():
        cpus, gpus, shared, owned = 0, 0, Counter(), []
        for start, place in ((s, p) for s in running for p in s.places if p.node == name):
            amounts = requests[start.job].variants[start.variant]
            cpus += amounts["cpus"] * place.ranks
            gpus += int(amounts["gpus"]) * place.ranks
            assert len(place.shares) == (place.ranks if amounts["gpus"] % 1 else 0)
            for label in place.shares:
                shared[label] += amounts["gpus"]
            owned.append(requests[start.job].nodes > 1)
        assert cpus <= capacity["cpus"]
        assert gpus + len(shared) <= capacity["gpus"]
        assert max(shared.values(), default=0) < 1.00001
        assert len(owned) == 1 or not any(owned)


@pytest.mark.parametrize("seed", range(12))
def test_random_histories_overbook_nothing_and_lose_nothing(seed, monkeypatch):
    violation, violations = planner.Problem.violation, []
    monkeypatch.setattr(
        planner.Problem, "violation", lambda *plan: violations.append(violation(*plan))
    )
    if seed % 4 == 3:
        monkeypatch.setattr(queue_module, "_PAIRS", 0)
        monkeypatch.setattr(queue_module, "_SHAPES", 3)
    choose, queue = random.Random(seed), Queue(deadline=None, ageing=600)
    capacities, requests, left, running = {}, {}, Counter(), []
    for now in itertools.count():
        if now % 10 == 0 and len(capacities) <= seed % 5:
            capacities[str(now)] = {"cpus": choose.randint(4, 9), "gpus": choose.randint(0, 4)}
            queue.set_node(str(now), capacities[str(now)], group=choose.choice("xxxy"))
        if now < 50 and not queue.refusal(request := random_request(choose)):
            requests[now], left[now] = request, choose.choice([1, 1, 3])
            queue.add(now, request, now, choose.randrange(3), left[now])
        if +left and choose.random() < 0.1:
            queue.set_priority(choose.choice(list(+left)), choose.randrange(3))
            queue.cancel(job := choose.choice(list(+left)), 1)
            left[job] -= 1
        for start in queue.round(now):
            request = requests[start.job]
            assert sum(place.ranks for place in start.places) == max(request.ranks, request.nodes)
            left[start.job] -= 1
            running.append(start)
        audit(running, requests, capacities)
        assert all(queue.why(job, now) for job in +left)
        if running:
            queue.finish(running.pop(choose.randrange(len(running))))
        elif now >= 50:
            break
    assert not any(left.values())
    assert not any(violations)
