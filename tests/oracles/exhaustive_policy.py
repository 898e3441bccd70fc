"""An exhaustive search for the best plan under the scheduling rule, independent of the policy.

A case has `workers` (amounts), `running` (worker and request) and `jobs` (count, priority, variants
and nodes). A task's choice is None, ("start", node, variant), ("whole", nodes) or ("hold", node).
"""

import itertools
from collections import Counter
from fractions import Fraction
from functools import cache

from ringway.scheduler.policy import Queue, Request
from ringway.scheduler.policy.request import Place, Start


def frozen(amounts):
    return tuple(sorted((name, amount) for name, amount in amounts.items() if amount))


def fits(amounts, capacity):
    return all(amount <= capacity.get(name, 0) for name, amount in dict(amounts).items())


@cache
def empty_gap(variants, capacity):
    capacity, most = dict(capacity), Counter()
    counts = [range(min(capacity.get(r, 0) // x for r, x in v) + 1) for v in variants]
    for mix in itertools.product(*counts):
        used = Counter()
        for count, variant in zip(mix, variants, strict=True):
            used.update({name: amount * count for name, amount in variant})
        if fits(used, capacity):
            most |= used
    return Counter(capacity) - most


class Rule:
    def __init__(self, case):
        self.nodes, self.running = case["workers"], case["running"]
        self.indices = range(len(self.nodes))
        self.free = [Counter(node) for node in self.nodes]
        for job in self.running:
            self.free[job["worker"]] -= Counter(job["request"])
        self.tasks = sorted(
            (
                (job["priority"], self.shape(job), index)
                for index, job in enumerate(case["jobs"])
                for _ in range(job["count"])
            ),
            key=lambda task: -task[0],
        )

    @staticmethod
    def shape(job):
        """Return a job's shape: its number of whole nodes, or else its variants."""
        return job["nodes"] if job["nodes"] > 1 else tuple(sorted({*map(frozen, job["variants"])}))

    def capable(self, node, shape):
        if isinstance(shape, int):
            return shape <= len(self.nodes)
        return any(fits(variant, self.nodes[node]) for variant in shape)

    def gap(self, node, shape):
        if isinstance(shape, int):
            return {}
        gap = empty_gap(shape, frozen(self.nodes[node]))
        for job in self.running:
            if job["worker"] == node and (frozen(job["request"]),) != shape:
                gap = gap - Counter(job["request"])
        return gap

    def options(self, shape):
        yield None
        if isinstance(shape, int):
            idle = [w for w in self.indices if all(job["worker"] != w for job in self.running)]
            yield from (("whole", some) for some in itertools.combinations(idle, shape))
            return
        for node in self.indices:
            fitting = [variant for variant in shape if fits(variant, self.free[node])]
            yield from (("start", node, variant) for variant in fitting)
            if not fitting and self.capable(node, shape):
                yield "hold", node

    def used(self, choices, below=None):
        used = [Counter() for _ in self.nodes]
        for (priority, _, _), choice in zip(self.tasks, choices, strict=False):
            if choice and (below is None or priority < below):
                if choice[0] == "start":
                    used[choice[1]].update(dict(choice[2]))
                for node in choice[1] if choice[0] == "whole" else ():
                    used[node].update(self.nodes[node])
        return used

    def legal(self, choices):
        """Check the choices of the first tasks, which come by priority.

        A list that is not legal cannot become so by growing.
        """
        used = self.used(choices)
        held = [choice[1] for choice in choices if choice and choice[0] == "hold"]
        if not all(map(fits, used, self.free)):
            return False
        if len(set(held)) < len(held) or any(used[node] for node in held):
            return False
        passed, unserved = {}, {}
        for (priority, shape, _), choice in zip(self.tasks, choices, strict=False):
            if not choice or choice[0] == "hold":
                passed.setdefault(shape, priority)
            elif passed.get(shape, priority) > priority:
                return False
            if not choice:
                unserved.setdefault(shape, priority)
        return all(
            fits(lower, self.gap(node, shape))
            for shape, priority in unserved.items()
            for node, lower in enumerate(self.used(choices, priority))
            if lower and self.capable(node, shape)
        )

    def value(self, choices):
        free, used = sum(self.free, Counter()), sum(self.used(choices), Counter())
        return sum(Fraction(amount, free[name]) for name, amount in used.items())

    def best(self, choices=(), first=0):
        index = len(choices)
        if index == len(self.tasks):
            return self.value(choices)
        # Two tasks of one job are interchangeable, so one order of their choices is enough.
        first = first if index and self.tasks[index] == self.tasks[index - 1] else 0
        options = list(enumerate(self.options(self.tasks[index][1])))[first:]
        longer = [((*choices, option), number) for number, option in options]
        return max((self.best(*each) for each in longer if self.legal(each[0])), default=-1)


def queue_of(case, **options):
    queue = Queue(**{"deadline": None} | options)
    for index, capacity in enumerate(case["workers"]):
        queue.set_node(str(index), capacity)
    for index, job in enumerate(case["running"]):
        start = Start(-1 - index, 0, (Place(str(job["worker"]), 1),))
        queue.resume(start, Request((job["request"],)))
    for index, job in enumerate(case["jobs"]):
        variants = tuple(job["variants"]) if job["nodes"] == 1 else ({},)
        queue.add(index, Request(variants, nodes=job["nodes"]), 0, job["priority"], job["count"])
    return queue


def choices_of(case, rule, **options):
    """Return the policy's decisions, as one choice for each of the rule's tasks."""
    queue = queue_of(case, **options)
    made = {index: [] for index in range(len(case["jobs"]))}
    for start in queue.round(0):
        job, nodes = case["jobs"][start.job], [int(place.node) for place in start.places]
        single = ("start", nodes[0], frozen(job["variants"][start.variant]))
        made[start.job].append(single if job["nodes"] == 1 else ("whole", tuple(sorted(nodes))))
    for node, index in queue.holds().items():
        made[index].append(("hold", int(node)))
    for index in made:
        assert queue.why(index, 0)
    choices = [made[index].pop(0) if made[index] else None for _, _, index in rule.tasks]
    assert not any(made.values())
    for (_, shape, _), choice in zip(rule.tasks, choices, strict=True):
        assert choice in list(rule.options(shape))
    return choices


def random_case(random):
    names = ["cpus", "gpus", "licences"][: random.choice([1, 1, 2, 2, 3])]

    def amounts(least, most):
        found = {name: random.choice([0, random.randint(1, most // 2)]) for name in names}
        return found | {"cpus": random.randint(least, most)}

    nodes = [amounts(3, 9) for _ in range(random.choice([1, 2, 2, 3, 3, 4]))]
    if random.random() < 0.4:
        nodes = [nodes[0]] * len(nodes)
    free, running = [Counter(node) for node in nodes], []
    for _ in range(random.randint(0, len(nodes) + 1)):
        node, request = random.randrange(len(nodes)), amounts(1, 4)
        if fits(request, free[node]):
            free[node] -= Counter(request)
            running.append({"worker": node, "request": request})
    jobs, tasks = [], 0
    while tasks < (8 if len(nodes) < 3 else 6) - 2:
        variants = [amounts(1, random.choice([2, 6])) for _ in range(random.choice([1, 1, 1, 2]))]
        jobs.append(
            {
                "count": random.choice([1, 1, 2, 3]),
                "priority": random.randint(0, 3),
                "variants": jobs[-1]["variants"] if jobs and random.random() < 0.2 else variants,
                "nodes": random.choice([1] * 10 + [2, 2, 3]),
            }
        )
        tasks += jobs[-1]["count"]
    return {"workers": nodes, "running": running, "jobs": jobs}


def check(case):
    rule = Rule(case)
    assert rule.legal(choices_of(case, rule, deadline=0)), case
    choices = choices_of(case, rule)
    assert rule.legal(choices), case
    assert rule.value(choices) == rule.best(), case
    for index, choice in enumerate(choices):
        if choice and choice[0] == "hold":
            assert not rule.legal([*choices[:index], None, *choices[index + 1 :]]), case
