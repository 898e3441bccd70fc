"""The policy's one stateful face, for the server and the simulator alike."""

import heapq
import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from ringway.scheduler.policy import gaps, placing, reasons
from ringway.scheduler.policy.amounts import GPUS, NO_ROOM, Demand, fixed
from ringway.scheduler.policy.fallback import in_strict_order
from ringway.scheduler.policy.planner import plan_round
from ringway.scheduler.policy.request import Place, Request, Start
from ringway.scheduler.policy.rule import Plan, Problem, jobs_held_for
from ringway.scheduler.policy.shapes import Form, Mode, NodeType, Shape, ShapeCache
from ringway.scheduler.policy.solver import Solver
from ringway.scheduler.policy.waitlist import Ageing, Waiting, Waitlist
from ringway.scheduler.policy.workers import Worker

AGEING = 3600.0
_PAIRS = 30_000  # of a shape and a worker, that a round looks at
_SHAPES = 30  # that it looks at in any case


class Queue:
    """Workers and jobs come and go; `round` says what starts. Times are seconds on any one clock.

    Waiting `ageing` seconds is worth one priority. The solver gets `deadline` seconds of a round;
    with None its work is bounded instead, and the same calls always give the same starts.
    """

    def __init__(
        self, *, ageing: float | None = AGEING, deadline: float | None = 0.2, fill_gaps: bool = True
    ) -> None:
        self._ageing, self._deadline, self._fill_gaps = Ageing(ageing), deadline, fill_gaps
        self._solver, self._catalogue = Solver(), ShapeCache()
        self._workers: dict[str, Worker] = {}
        self._gone: dict[str, Worker] = {}  # with tasks that have not been finished
        self._kinds: dict[NodeType, list[Worker]] = {}
        self._surveyed = True
        self._waiting: dict[int, Waiting] = {}
        self._lines: dict[Shape, Waitlist] = {}
        self._running: dict[int, tuple[Form, int]] = {}  # with the count of tasks
        self._holds: dict[Worker, Shape] = {}
        self._serial = itertools.count()
        self._label = 0

    def set_worker(
        self,
        name: str,
        capacity: Mapping[str, float],
        *,
        group: str = "",
        lost_whole: int = 0,
        lost_shared: Collection[int] = (),
    ) -> None:
        """Add a worker, or change it. `capacity["gpus"]` counts the usable cards.

        Running jobs may sit on cards that are no longer usable: `lost_whole` counts those taken
        whole, and `lost_shared` has the labels of shared ones. Call again when such a job ends.
        """
        amounts = fixed(capacity)
        if capacity.get(GPUS, 0) % 1:
            raise ValueError(f"a worker has a whole number of GPUs, not {capacity[GPUS]:g}")
        kind = NodeType(Demand.of(amounts), group)
        if name not in self._workers:
            self._workers[name] = self._gone.pop(name, Worker(name))
            self._surveyed = False
        self._surveyed &= self._workers[name].kind == kind
        self._workers[name].change(kind, lost_whole, lost_shared)

    def remove_worker(self, name: str) -> None:
        """Its running tasks must still be finished."""
        if worker := self._workers.pop(name, None):
            self._holds.pop(worker, None)
            self._surveyed = False
            if worker.running:
                self._gone[name] = worker

    def refusal(self, request: Request) -> str | None:
        """Why the request is malformed or can never fit today's workers; None if it is fine."""
        self._survey()
        try:
            form = self._catalogue.form(request)
        except ValueError as error:
            return str(error)
        return None if form.shape.capable else reasons.never(form, self._catalogue.census)

    def check(self, request: Request) -> None:
        """Raises ValueError if the request is malformed."""
        self._catalogue.form(request)

    def add(
        self, job: int, request: Request, now: float, priority: int = 0, count: int = 1
    ) -> None:
        """`count` tasks wait, since `now`. If the job waits already, it gets as many more."""
        if count < 0:
            raise ValueError(f"count must be 0 or more, not {count}")
        if waiting := self._waiting.get(job):
            waiting.count += count
        elif count:
            form, tick = self._catalogue.form(request), self._ageing.tick(now)
            self._file(Waiting(job, form, count, priority, tick, next(self._serial)))

    def cancel(self, job: int, count: int | None = None) -> None:
        """Drop so many waiting tasks, or all. Nothing happens if none waits."""
        if waiting := self._waiting.get(job):
            waiting.count -= waiting.count if count is None else count
            if waiting.count <= 0:
                self._unfile(waiting)

    def set_priority(self, job: int, priority: int) -> None:
        """The job keeps its age. Nothing happens if no task of it waits."""
        if waiting := self._waiting.get(job):
            self._unfile(waiting)
            waiting.priority = priority
            self._file(waiting)

    def round(self, now: float) -> list[Start]:
        """One Start per task, most urgent first. Call it after changes, and now and then."""
        self._survey()
        if self._holds:
            self._drop_stale_holds()
        if not self._lines:
            return []
        tick = self._ageing.tick(now)
        if len(self._lines) == 1 and not self._holds:
            (shape,) = self._lines
            if (
                shape.mode is Mode.SINGLE
                and len(shape.variants) == 1
                and not shape.variants[0].share
            ):
                return self._fill(shape, tick)
        starts: list[Start] = []
        if len(self._lines) > self._most_shapes:
            for plan in in_strict_order(self._lines, self._kinds, self._holds):
                starts += self._carry_out(plan)
        problem = self._problem(tick)
        if problem.runs and (self._holds or any(problem.fitting.values())):
            plan = plan_round(problem, self._solver, self._deadline)
            unseen = {w: shape for w, shape in self._holds.items() if shape not in problem.runs}
            self._holds = unseen | plan.holds
            starts += self._carry_out(plan)
        return self._renew(starts, tick)

    def finish(self, start: Start) -> None:
        """Give back what a task had."""
        self._count(start, self._running[start.job][0], -1)

    def resume(self, start: Start, request: Request) -> None:
        """Count a task that was started before this queue was made."""
        for place in start.places:
            self._label = max((self._label, *place.shares))
            if place.worker not in self._workers:
                self._gone.setdefault(place.worker, Worker(place.worker))
        self._count(start, self._catalogue.form(request), 1)

    def holds(self) -> dict[str, int]:
        """The workers that are held, and for which jobs."""
        self._survey()
        self._drop_stale_holds()
        return {worker.name: job for worker, job in self._held_for().items()}

    def why(self, job: int, now: float) -> str:
        """Why a waiting job waits: "needs 4 GPUs; 2 are held for job 17"."""
        self._survey()
        self._drop_stale_holds()
        if (waiting := self._waiting.get(job)) is None:
            return "it does not wait for resources"
        shape, tick = waiting.form.shape, self._ageing.tick(now)
        if not shape.capable:
            return reasons.never(waiting.form, self._catalogue.census)
        held, holders = Plan({}, self._holds).held(), self._held_for()
        unserved = (
            line.task(jobs_held_for(other, held.get(other, [])))
            for other, line in self._lines.items()
            if other is not shape
        )
        own = self._ageing.urgency(waiting, tick)
        blockers = [w for w in unserved if w and self._ageing.urgency(w, tick) > own]
        blockers.sort(key=lambda blocker: blocker.origin)
        line = self._lines[shape]
        return reasons.why(
            reasons.Situation(
                shape,
                [worker for kind in shape.capable for worker in self._kinds[kind]],
                [worker for worker, holder in holders.items() if holder == job],
                {worker: holder for worker, holder in holders.items() if holder != job},
                [(blocker.form.shape, blocker.job) for blocker in blockers],
                gaps.gap if self._fill_gaps else lambda worker, shape: NO_ROOM,
                (line.jobs[0].job, ahead) if (ahead := line.index(waiting)) else None,
                len(self._workers) > 1,
            )
        )

    def _fill(self, shape: Shape, tick: int) -> list[Start]:
        """One plain shape waits, so the rule comes down to starting all that fit, in order."""
        starts: list[Start] = []
        for kind in shape.capable:
            for worker in self._kinds[kind]:
                for _ in range(worker.free.fit(shape.variants[0])):
                    place = Place(worker.name, self._lines[shape].jobs[0].form.ranks)
                    starts.append(self._start(shape, 0, (place,)))
                    if not self._lines:
                        return starts
        return self._renew(starts, tick)

    @property
    def _most_shapes(self) -> int:
        return max(_PAIRS // max(len(self._workers), 100), _SHAPES)

    def _problem(self, tick: int) -> Problem:
        shapes = [shape for shape in self._lines if shape.capable]
        floor = None  # a round that leaves out shapes must leave out all that they could block
        if len(shapes) > (most := self._most_shapes):
            *shapes, left_out = heapq.nsmallest(
                most + 1, shapes, key=lambda shape: self._lines[shape].head
            )
            floor = self._ageing.urgency(self._lines[left_out].jobs[0], tick)

        def runs(shape: Shape, count: int) -> Iterator[tuple[int, int]]:
            found = self._lines[shape].runs(self._ageing, tick, count)
            return found if floor is None else itertools.takewhile(lambda r: r[0] >= floor, found)

        return Problem(self._kinds, shapes, runs, self._holds, self._fill_gaps)

    def _carry_out(self, plan: Plan) -> list[Start]:
        labels, starts = placing.Labels(plan, self._fresh_labels()), []
        for run, variant, pieces in placing.tasks(plan):
            form = self._lines[run.shape].jobs[0].form
            starts.append(self._start(run.shape, variant, labels.places(form, variant, pieces)))
        for worker in plan.starts:
            self._holds.pop(worker, None)
        return starts

    def _start(self, shape: Shape, variant: int, places: tuple[Place, ...]) -> Start:
        waiting = self._lines[shape].jobs[0]
        start = Start(waiting.job, waiting.form.variant_of[variant], places)
        self._count(start, waiting.form, 1)
        self.cancel(waiting.job, 1)
        return start

    def _renew(self, starts: list[Start], tick: int) -> list[Start]:
        for start in starts:
            waiting = self._waiting.get(start.job)
            if waiting and (since := self._ageing.renewed(waiting, tick)) > waiting.since:
                self._unfile(waiting)
                waiting.since = since
                self._file(waiting)
        return starts

    def _count(self, start: Start, form: Form, sign: int) -> None:
        form, tasks = self._running.pop(start.job, (form, 0))
        if tasks + sign:
            self._running[start.job] = form, tasks + sign
        for place in start.places:
            worker = self._workers.get(place.worker) or self._gone[place.worker]
            worker.count(start, place, form, sign)
            if not worker.running:
                self._gone.pop(place.worker, None)

    def _file(self, waiting: Waiting) -> None:
        waiting.origin = self._ageing.origin(waiting)
        self._waiting[waiting.job] = waiting
        if (line := self._lines.get(waiting.form.shape)) is None:
            line = self._lines[waiting.form.shape] = Waitlist()
        line.insert(waiting)

    def _unfile(self, waiting: Waiting) -> None:
        line = self._lines[waiting.form.shape]
        del self._waiting[waiting.job], line.jobs[line.index(waiting)]
        if not line.jobs:
            del self._lines[waiting.form.shape]

    def _survey(self) -> None:
        if self._surveyed:
            return
        self._surveyed, self._kinds = True, {}
        for worker in self._workers.values():
            self._kinds.setdefault(worker.kind, []).append(worker)
        census = Counter({kind: len(alike) for kind, alike in self._kinds.items()})
        if self._catalogue.update(census):
            self._lines = {}
            for waiting in sorted(self._waiting.values(), key=lambda w: (w.origin, w.serial)):
                self._file(waiting)

    def _drop_stale_holds(self) -> None:
        self._holds = {
            worker: shape
            for worker, shape in self._holds.items()
            if shape in self._lines and worker.kind in shape.capable
        }

    def _held_for(self) -> dict[Worker, int]:
        found = {}
        for shape, workers in Plan({}, self._holds).held().items():
            for position, worker in enumerate(workers):
                if waiting := self._lines[shape].task(position * (shape.mode is Mode.SINGLE)):
                    found[worker] = waiting.job
        return found

    def _fresh_labels(self) -> Iterator[int]:
        while True:
            self._label += 1
            yield self._label
