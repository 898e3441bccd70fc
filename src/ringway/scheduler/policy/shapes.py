"""Requests as the rule sees them. Jobs of one shape are interchangeable."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple
from weakref import WeakValueDictionary

from ringway.scheduler.policy.amounts import Capacity, Demand, fixed
from ringway.scheduler.policy.request import Request


class NodeType(NamedTuple):
    """Workers of one kind are alike when empty."""

    capacity: Demand
    group: str


class Mode(Enum):
    """What a job is placed in pieces of."""

    SINGLE = "the job"
    SPANNING = "a rank"
    WHOLE = "a worker"


@dataclass(eq=False)
class Shape:
    mode: Mode
    variants: tuple[Demand, ...]  # of one piece
    width: int  # pieces in a job
    group: str | None
    capable: dict[NodeType, int] = field(default_factory=dict)  # pieces on an empty worker

    def survey(self, census: Counter[NodeType]) -> None:
        """Find the capable kinds. Those of a group that cannot hold an entire job are not."""
        self.capable = {}
        kinds = [kind for kind in census if self.group in (None, kind.group)]
        most = self.width if self.mode is Mode.SPANNING else 1
        for need in self.variants:
            pieces = {kind: Capacity.of(kind.capacity).fit(need, most) for kind in kinds}
            totals: Counter[str] = Counter()
            for kind, count in pieces.items():
                totals[kind.group] += count * census[kind]
            for kind, count in pieces.items():
                if count and kind.capacity.amounts and totals[kind.group] >= self.width:
                    self.capable.setdefault(kind, count)


@dataclass(eq=False)
class Form:
    """A request in fixed point. A gang's shape depends on whether it fits one worker."""

    needs: tuple[Demand, ...]  # of one rank
    ranks: int
    nodes: int
    group: str | None
    shape: Shape = field(init=False)
    variant_of: tuple[int, ...] = field(init=False)  # the request's, for each of the shape's


class ShapeCache:
    """One Form for like requests, and one Shape for like forms, for as long as they are in use."""

    def __init__(self) -> None:
        self.census: Counter[NodeType] = Counter()
        self._forms: WeakValueDictionary[object, Form] = WeakValueDictionary()
        self._shapes: WeakValueDictionary[object, Shape] = WeakValueDictionary()

    def form(self, request: Request) -> Form:
        """Raises ValueError if the request is malformed."""
        variants = tuple(tuple(variant.items()) for variant in request.variants)
        key = (variants, request.ranks, request.nodes, request.group)
        if (form := self._forms.get(key)) is None:
            form = self._forms[key] = _parse(request)
            self._classify(form)
        return form

    def update(self, census: Counter[NodeType]) -> bool:
        """The workers have changed. Tells whether any form has a new shape."""
        self.census = census
        for shape in list(self._shapes.values()):
            shape.survey(census)
        before = {form: form.shape for form in self._forms.values() if form.ranks > 1}
        for form in before:
            self._classify(form)
        return any(form.shape is not shape for form, shape in before.items())

    def _classify(self, form: Form) -> None:
        if form.nodes > 1:
            self._assign(form, Mode.WHOLE, -(-form.ranks // form.nodes), form.nodes)
            return
        self._assign(form, Mode.SINGLE, form.ranks, 1)
        if form.ranks > 1 and not form.shape.capable:
            self._assign(form, Mode.SPANNING, 1, form.ranks)

    def _assign(self, form: Form, mode: Mode, ranks_per_piece: int, width: int) -> None:
        pieces = [need.times(ranks_per_piece) for need in form.needs]
        key = (mode, tuple(sorted(set(pieces))), width, form.group)
        if (shape := self._shapes.get(key)) is None:
            shape = self._shapes[key] = Shape(*key)
            shape.survey(self.census)
        form.shape, form.variant_of = shape, tuple(map(pieces.index, shape.variants))


def _parse(request: Request) -> Form:
    for name, count in (("ranks", request.ranks), ("nodes", request.nodes)):
        if count < 1:
            raise ValueError(f"{name} must be 1 or more, not {count}")
    needs = tuple(Demand.of(fixed(variant)) for variant in request.variants)
    if not needs or (request.nodes == 1 and not all(need.amounts for need in needs)):
        raise ValueError("a job must ask for some of at least one resource")
    return Form(needs, max(request.ranks, request.nodes), request.nodes, request.group)
