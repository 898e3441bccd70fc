"""Groups requests into shapes. To the scheduling rule, jobs of one shape are interchangeable."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple
from weakref import WeakValueDictionary

from ringway.scheduler.policy.amounts import Capacity, Demand, fixed
from ringway.scheduler.policy.request import Request


class NodeType(NamedTuple):
    """A node's total capacity and group. Nodes of one type are alike when empty."""

    capacity: Demand
    group: str


class Mode(Enum):
    """How a job is split into pieces, the units that the policy places on nodes."""

    SINGLE = auto()  # the job is one piece
    SPANNING = auto()  # each rank is a piece
    WHOLE = auto()  # each piece takes a whole node


@dataclass(eq=False)
class Shape:
    """What the jobs with equivalent requests demand, and which node types could run them."""

    mode: Mode
    variants: tuple[Demand, ...]  # of one piece
    width: int  # pieces in a job
    group: str | None
    capable: dict[NodeType, int] = field(default_factory=dict)  # pieces that fit an empty node

    def find_capable(self, type_counts: Counter[NodeType]) -> None:
        """Set `capable`. A type does not count if its group cannot hold an entire job."""
        self.capable = {}
        types = [node_type for node_type in type_counts if self.group in (None, node_type.group)]
        most = self.width if self.mode is Mode.SPANNING else 1
        for demand in self.variants:
            pieces = {one: Capacity.of(one.capacity).fit(demand, most) for one in types}
            totals: Counter[str] = Counter()
            for node_type, count in pieces.items():
                totals[node_type.group] += count * type_counts[node_type]
            for node_type, count in pieces.items():
                if count and node_type.capacity.amounts and totals[node_type.group] >= self.width:
                    self.capable.setdefault(node_type, count)


@dataclass(eq=False)
class ParsedRequest:
    """A checked request in fixed point. A gang's shape depends on whether it fits one node."""

    demands: tuple[Demand, ...]  # of one rank
    ranks: int
    nodes: int
    group: str | None
    shape: Shape = field(init=False)
    variant_of: tuple[int, ...] = field(init=False)  # maps the shape's variants to ours


class ShapeCache:
    """Gives equal requests one `ParsedRequest`, and equivalent ones one `Shape`, while in use."""

    def __init__(self) -> None:
        self.type_counts: Counter[NodeType] = Counter()
        self._parsed: WeakValueDictionary[object, ParsedRequest] = WeakValueDictionary()
        self._shapes: WeakValueDictionary[object, Shape] = WeakValueDictionary()

    def parse(self, request: Request) -> ParsedRequest:
        """Return the parsed request. Raises ValueError if it is malformed."""
        variants = tuple(tuple(variant.items()) for variant in request.variants)
        key = (variants, request.ranks, request.nodes, request.group)
        if (parsed := self._parsed.get(key)) is None:
            parsed = self._parsed[key] = _parse(request)
            self._classify(parsed)
        return parsed

    def update(self, type_counts: Counter[NodeType]) -> bool:
        """Take in a change of the nodes. Return whether any request has a new shape."""
        self.type_counts = type_counts
        for shape in list(self._shapes.values()):
            shape.find_capable(type_counts)
        before = {parsed: parsed.shape for parsed in self._parsed.values() if parsed.ranks > 1}
        for parsed in before:
            self._classify(parsed)
        return any(parsed.shape is not shape for parsed, shape in before.items())

    def _classify(self, parsed: ParsedRequest) -> None:
        if parsed.nodes > 1:
            self._assign(parsed, Mode.WHOLE, -(-parsed.ranks // parsed.nodes), parsed.nodes)
            return
        self._assign(parsed, Mode.SINGLE, parsed.ranks, 1)
        if parsed.ranks > 1 and not parsed.shape.capable:
            self._assign(parsed, Mode.SPANNING, 1, parsed.ranks)

    def _assign(self, parsed: ParsedRequest, mode: Mode, ranks_per_piece: int, width: int) -> None:
        pieces = [demand.times(ranks_per_piece) for demand in parsed.demands]
        key = (mode, tuple(sorted(set(pieces))), width, parsed.group)
        if (shape := self._shapes.get(key)) is None:
            shape = self._shapes[key] = Shape(*key)
            shape.find_capable(self.type_counts)
        parsed.shape, parsed.variant_of = shape, tuple(map(pieces.index, shape.variants))


def _parse(request: Request) -> ParsedRequest:
    for name, count in (("ranks", request.ranks), ("nodes", request.nodes)):
        if count < 1:
            raise ValueError(f"{name} must be 1 or more, not {count}")
    demands = tuple(Demand.of(fixed(variant)) for variant in request.variants)
    if not demands or (request.nodes == 1 and not all(demand.amounts for demand in demands)):
        raise ValueError("a job must ask for some of at least one resource")
    return ParsedRequest(demands, max(request.ranks, request.nodes), request.nodes, request.group)
