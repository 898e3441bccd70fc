"""Simulates flows in SimGrid, for the benchmark and the tests. It runs under the system's Python.

It reads the fields of a `benchmarks.simulation.Case` as JSON, and prints the finish times and the
CPU time that the flows took, without making the platform.
"""

import json
import math
import sys
import time

import simgrid

# Plain max-min fairness. Links have no latency, by which SimGrid would weight the flows.
SETTINGS = [
    "network/model:CM02",
    "network/crosstraffic:0",
    "network/TCP-gamma:0",
    "network/weight-S:0",
    "maxmin/precision:1e-9",
    "surf/precision:1e-12",
]


def make_platform(case):
    """Build the network, and return a pair of hosts for each path."""
    zone = simgrid.NetZone.create_full_zone("zone")
    links = [zone.create_link(f"link{n}", float(rate)) for n, rate in enumerate(case["bandwidths"])]
    for number in case["unshared"]:
        links[number].set_sharing_policy(simgrid.Link.SharingPolicy.FATPIPE, None)
    hops = [simgrid.LinkInRoute(link.seal()) for link in links]
    side = math.isqrt(len(case["paths"])) + 1
    hosts = [zone.create_host(f"host{n}", 1e9).seal() for n in range(2 * side)]
    pairs = [(hosts[n // side], hosts[side + n % side]) for n in range(len(case["paths"]))]
    for (source, target), path in zip(pairs, case["paths"], strict=True):
        zone.add_route(source.netpoint, target.netpoint, None, None, [hops[n] for n in path], False)
    zone.seal()
    return pairs


def main():
    case = json.load(sys.stdin)
    engine = simgrid.Engine(["flows", "--log=root.thres:error", *(f"--cfg={s}" for s in SETTINGS)])
    pairs = make_platform(case)
    sizes, starts, latency = case["sizes"], case["starts"], case["latency"]
    finishes = [None] * len(sizes)

    def send(flow):
        due = max(starts[flow], simgrid.Engine.clock) + latency[flow] if chained else moving(flow)
        if due > simgrid.Engine.clock:
            simgrid.this_actor.sleep_until(due)
        return simgrid.Comm.sendto_async(*pairs[case["path_of"][flow]], int(sizes[flow]))

    def moving(flow):
        return starts[flow] + latency[flow]

    def in_turn(flows):
        for flow in flows:
            send(flow).wait()
            finishes[flow] = simgrid.Engine.clock

    def at_will(flows):  # one actor for all, since each actor is a thread
        for flow, comm in [(flow, send(flow)) for flow in sorted(flows, key=moving)]:
            comm.wait()
            finishes[flow] = comm.finish_time

    began = time.process_time()
    chained = case["chain"] > 1
    length = case["chain"] if chained else len(sizes)
    for first in range(0, len(sizes), length):
        flows = range(first, first + length)
        simgrid.Actor.create(str(first), pairs[0][0], in_turn if chained else at_will, flows)
    engine.run()
    print(json.dumps({"finishes": finishes, "seconds": time.process_time() - began}))


if __name__ == "__main__":
    main()
