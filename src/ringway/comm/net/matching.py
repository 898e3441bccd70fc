"""Which interfaces of two hosts make rails. Pure, and both ends get the same answer.

Addresses only hint at the wiring, so the answer is a list to try: first the matched pairs, in which
no interface appears twice, then fallbacks. The engine dials a candidate unless an earlier one that
shares an interface with it is up.
"""

from collections.abc import Sequence
from enum import IntEnum
from itertools import product
from typing import NamedTuple

from ringway.comm.net.assignment import Edge, heaviest_matching
from ringway.comm.net.interfaces import (
    MOST_INTERFACES,
    Address,
    Interface,
    needs_scope,
    only_link_local,
    sharing_a_subnet,
)

MOST_CANDIDATES = 64
DEFAULT_SPEED = 125_000_000  # bytes per second; the engine measures the real one


class Host(NamedTuple):
    name: str
    interfaces: Sequence[Interface]


class Candidate(NamedTuple):
    local_interface: int  # indices into each host's interfaces
    remote_interface: int
    source: str
    destination: str
    device: str  # that the connection must leave by, where routing would not see to it
    speed: float
    label: str


class Matching(NamedTuple):
    candidates: list[Candidate]
    matched: int  # how many of them, at the front, are matched pairs
    warnings: list[str]
    left_out: list[str]  # "node1 docker0: both hosts have 172.17.0.1"


LOOPBACK = [Candidate(0, 0, "", "127.0.0.1", "", 5e9, "loopback (127.0.0.1)")]


class _Reach(IntEnum):
    """The best first."""

    SAME_SUBNET = 0
    ROUTED = 1
    LINK_LOCAL = 2


class _Nic(NamedTuple):
    host: str
    number: int
    interface: Interface
    addresses: list[Address]  # less those that both hosts have
    has_twin: bool  # another card of its host is on its subnet

    def __str__(self) -> str:
        return f"{self.host} {self.interface.name}"


class _Route(NamedTuple):
    """An address at each end."""

    reach: _Reach
    addresses: tuple[Address, Address]


class _Pair(NamedTuple):
    """A card at each end, the lower host's first, and the ways between them, the best first."""

    cards: tuple[_Nic, _Nic]
    ways: list[_Route]

    @property
    def reach(self) -> _Reach:
        return min(way.reach for way in self.ways)

    @property
    def speed(self) -> int:
        return min(card.interface.speed or DEFAULT_SPEED for card in self.cards)

    @property
    def namesakes(self) -> bool:
        """Hosts that are built alike tend to be wired alike."""
        return self.cards[0].interface.name == self.cards[1].interface.name


def match(ours: Host, theirs: Host, we_are_lower: bool) -> Matching:
    """`we_are_lower` must be true at exactly one end. All is worked out as that end sees it."""
    lower, upper = (ours, theirs) if we_are_lower else (theirs, ours)
    lower_cards, upper_cards = _cards(lower, upper), _cards(upper, lower)
    pairs = {
        (one.number, other.number): _Pair((one, other), ways)
        for one, other in product(lower_cards, upper_cards)
        if (ways := _ways(one, other))
    }
    chosen = set(heaviest_matching(_weights(pairs)))
    ranked = sorted(pairs.items(), key=lambda item: (item[1].reach, -item[1].speed))
    matched = [pair for edge, pair in ranked if edge in chosen]
    others = [pair for edge, pair in ranked if edge not in chosen]

    order = [(pair, pair.ways[0]) for pair in matched]
    order += [(pair, way) for pair in matched for way in pair.ways[1:3]]
    order += [(pair, pair.ways[0]) for pair in others]
    order += [(pair, way) for pair in others for way in pair.ways[1:3]]
    order += [(pair, way) for pair in matched + others for way in pair.ways[3:]]
    return Matching(
        [_candidate(pair, way, we_are_lower) for pair, way in order[:MOST_CANDIDATES]],
        len(matched),
        [warning for pair in matched if (warning := _mtu_warning(*pair.cards))],
        _left_out(lower_cards, upper, matched, others)
        + _left_out(upper_cards, lower, matched, others),
    )


def _cards(host: Host, other: Host) -> list[_Nic]:
    theirs = {address.ip for interface in other.interfaces for address in interface.parsed()}
    twins = sharing_a_subnet(host.interfaces)
    cards = []
    for number, interface in enumerate(host.interfaces):
        every = interface.parsed()
        own = [address for address in every if address.ip not in theirs]
        if only_link_local(own) and not only_link_local(every):
            own = []  # a private bridge such as docker0 leads nowhere by any address
        cards.append(_Nic(host.name, number, interface, own, interface.name in twins))
    return cards


def _ways(one: _Nic, other: _Nic) -> list[_Route]:
    ways = [
        _Route(_reach(a, b), (a, b))
        for a, b in product(one.addresses, other.addresses)
        if a.version == b.version and a.ip.is_link_local == b.ip.is_link_local
    ]
    ways.sort(key=lambda way: (way.reach, way.addresses[0].version))
    # Linux answers ARP for an address on all its cards, so with twins on one switch two IPv4 rails
    # may arrive on the same card. IPv6 has no such flux.
    if (one.has_twin or other.has_twin) and ways and ways[0].reach is _Reach.SAME_SUBNET:
        ways.sort(key=lambda way: way.addresses[0].version == 4 or way.reach is _Reach.ROUTED)
    return ways


def _reach(a: Address, b: Address) -> _Reach:
    if needs_scope(a):
        return _Reach.LINK_LOCAL
    return _Reach.SAME_SUBNET if a.ip in b.network and b.ip in a.network else _Reach.ROUTED


def _weights(pairs: dict[Edge, _Pair]) -> dict[Edge, int]:
    """Each criterion is a digit, in a base so large that no sum carries into the next."""
    base = (MOST_INTERFACES + 1) * max((pair.speed for pair in pairs.values()), default=1)
    weights = dict.fromkeys(pairs, 0)
    for edge, pair in pairs.items():
        reach = pair.reach
        digits = (reach is _Reach.SAME_SUBNET, reach is _Reach.ROUTED, pair.speed, pair.namesakes)
        for digit in digits:
            weights[edge] = weights[edge] * base + digit
    return weights


def _candidate(pair: _Pair, way: _Route, we_are_lower: bool) -> Candidate:
    step = 1 if we_are_lower else -1
    ours, theirs = pair.cards[::step]
    source, destination = way.addresses[::step]
    scope = f"%{ours.interface.name}" if needs_scope(source) else ""
    return Candidate(
        ours.number,
        theirs.number,
        f"{source.ip}{scope}",
        f"{destination.ip}{scope}",
        ours.interface.name if ours.has_twin else "",
        pair.speed,
        f"{ours} ({source.ip}) to {theirs} ({destination.ip})",
    )


def _mtu_warning(one: _Nic, other: _Nic) -> str | None:
    if one.interface.mtu == other.interface.mtu:
        return None
    return (
        f"{one} has an MTU of {one.interface.mtu}, and {other} has {other.interface.mtu}. "
        "The rail between them is used only if a full-size probe gets through."
    )


def _left_out(
    cards: list[_Nic], other: Host, matched: list[_Pair], others: list[_Pair]
) -> list[str]:
    def is_in(card: _Nic, pairs: list[_Pair]) -> bool:
        return any(end is card for pair in pairs for end in pair.cards)

    def reason(card: _Nic) -> str:
        if not card.addresses:
            shared = min(card.interface.parsed(), key=needs_scope)
            return f"both hosts have {shared.ip}"
        if is_in(card, others):
            return f"only a fallback, since {other.name} has no interface left for it"
        return f"{other.name} has no address of its kind"

    return [f"{card}: {reason(card)}" for card in cards if not is_in(card, matched)]
