"""A reference solver for flows, in exact fractions, which recomputes all rates at every event.

It takes the JSON of a flows file, follows the documented rules, and shares no code with the
simulator.
"""

import math
from collections import Counter
from dataclasses import dataclass
from fractions import Fraction


@dataclass(eq=False)
class Flow:
    spec: dict
    start: Fraction
    left: Fraction
    delay: Fraction  # the part of its latency that is still to wait out
    state: str = "pending"  # then queued, running, finished or cancelled
    preempted: bool = False
    arrival: int = 0
    finish: Fraction | None = None

    @property
    def priority(self):
        return self.spec.get("priority", 0)


def fair_rates(flows, links, bandwidth):
    """Return max-min fair rates: within a priority, all rise until one of their links is full."""
    left, rates = dict(bandwidth), {}
    shared = {name for name, link in links.items() if link.get("shared", True)}
    for priority in sorted({flow.priority for flow in flows}, reverse=True):
        rising = [flow for flow in flows if flow.priority == priority]
        while rising:
            crossings = Counter(name for flow in rising for name in flow.spec["path"])
            fair_shares = {
                n: left[n] / count if n in shared else left[n] for n, count in crossings.items()
            }
            tightest = min(fair_shares, key=fair_shares.get)
            for flow in [flow for flow in rising if tightest in flow.spec["path"]]:
                rates[flow] = fair_shares[tightest]
                rising.remove(flow)
                for name in filter(shared.__contains__, flow.spec["path"]):
                    left[name] -= rates[flow]
    return rates


def script(document, flows):
    """Return the file's timed events in order."""
    events = []
    for name, link in document["links"].items():
        events += [(at, "rate", name, link["bandwidth"]) for at in link.get("restore", ())]
        events += [(c["at"], "rate", name, c["bandwidth"]) for c in link.get("changes", ())]
        events += [(at, "rate", name, 0) for at in link.get("fail", ())]
    for flow in flows:
        for verb in ("preempt", "resume"):
            events += [(at, verb, flow, None) for at in flow.spec.get(verb, ())]
        if "cancel" in flow.spec:
            events.append((flow.spec["cancel"], "cancel", flow, None))
    return sorted(((Fraction(at), *rest) for at, *rest in events), key=lambda event: event[0])


def cancel(flow, flows):
    if flow.state not in ("finished", "cancelled"):
        flow.state = "cancelled"
        for other in flows:
            if flows.index(flow) in other.spec.get("after", ()):
                cancel(other, flows)


def admit(flows, links):
    def has_room(name):
        users = [flow for flow in flows if flow.state == "running" and name in flow.spec["path"]]
        return len(users) < links[name].get("limit", math.inf)

    for flow in sorted(flows, key=lambda flow: (-flow.priority, flow.arrival)):
        if flow.state == "queued" and all(map(has_room, flow.spec["path"])):
            flow.state = "running"


def solve(document):
    """Return each flow's finish time, or None."""
    links = document["links"]
    bandwidth = {name: Fraction(link["bandwidth"]) for name, link in links.items()}
    flows = [
        Flow(
            spec,
            Fraction(spec["start"]),
            Fraction(spec["size"]),
            sum(Fraction(links[n]["latency"]) for n in spec["path"]),
        )
        for spec in document["flows"]
    ]
    events, now, arrivals = script(document, flows), Fraction(0), 0
    while True:
        while events and events[0][0] == now:
            _, verb, subject, value = events.pop(0)
            if verb == "rate":
                bandwidth[subject] = Fraction(value)
            elif verb == "cancel":
                cancel(subject, flows)
            else:
                subject.preempted = verb == "preempt"
                if subject.preempted and subject.state in ("queued", "running"):
                    subject.state = "pending"
        for flow in flows:
            released = all(flows[n].state == "finished" for n in flow.spec.get("after", ()))
            if flow.state == "pending" and released and not flow.preempted and flow.start <= now:
                arrivals += 1
                flow.state, flow.arrival = "queued", arrivals
        admit(flows, links)

        running = [flow for flow in flows if flow.state == "running"]
        rates = fair_rates([flow for flow in running if not flow.delay], links, bandwidth)
        steps = [flow.left / rate for flow, rate in rates.items() if rate]
        steps += [flow.delay for flow in running if flow.delay]
        steps += [flow.start - now for flow in flows if flow.start > now]
        steps += [events[0][0] - now] if events else []
        if not steps:
            return [flow.finish for flow in flows]
        step = min(steps)
        now += step
        for flow in running:
            if flow.delay:
                flow.delay -= step
            elif rates[flow]:
                flow.left -= rates[flow] * step
                if flow.left == 0:
                    flow.state, flow.finish = "finished", now
