"""Which interfaces of two hosts are paired into rails."""

import itertools
import random

import pytest

from ringway.comm.net.interfaces import MAX_INTERFACES, Interface
from ringway.comm.net.matching import (
    DEFAULT_SPEED,
    MAX_CANDIDATES,
    HostInterfaces,
    heaviest_matching,
    match,
)


def nic(addresses, name="", **more):
    return Interface(name, tuple(addresses.split()), **more)


def host(name, *nics):
    nics = [nic(one) if isinstance(one, str) else one for one in nics]
    named = [
        Interface(c.name or f"eth{n}", c.addresses, c.mtu, c.speed) for n, c in enumerate(nics)
    ]
    return HostInterfaces(name, named)


def between(ours, theirs):
    return match(host("node1", *ours), host("node2", *theirs), True)


def addresses(candidates):
    return [f"{candidate.source} {candidate.destination}" for candidate in candidates]


def matched(matching):
    return addresses(matching.candidates[: matching.matched])


def test_one_nic_each():
    matching = between(["10.0.0.1/24"], ["10.0.0.2/24"])
    label = "node1 eth0 (10.0.0.1) to node2 eth0 (10.0.0.2)"
    assert matching == ([(0, 0, "10.0.0.1", "10.0.0.2", "", DEFAULT_SPEED, label)], 1, [], [])


def test_subnets_count_for_more_than_names_and_speed():
    ours = [nic("10.0.0.1/24", speed=10**10), nic("10.0.1.1/24", speed=10**6)]
    theirs = [nic("10.0.1.2/24", speed=10**10), nic("10.0.0.2/24", speed=10**7)]
    assert matched(between(ours, theirs)) == ["10.0.0.1 10.0.0.2", "10.0.1.1 10.0.1.2"]


def test_most_pairs_come_before_the_best_pair():
    matching = between(["10.0.0.1/24 fd01::1/64", "10.1.0.1/24"], ["10.0.0.2/24", "fd02::2/64"])
    assert matched(matching) == ["fd01::1 fd02::2", "10.1.0.1 10.0.0.2"]
    assert addresses(matching.candidates)[2:] == ["10.0.0.1 10.0.0.2"]


def test_the_faster_nic_gets_the_only_partner():
    ours = [nic("10.1.0.1/24", speed=10**8), nic("10.2.0.1/24", speed=10**9)]
    matching = between(ours, [nic("10.3.0.2/24", speed=10**10)])
    assert matched(matching) == ["10.2.0.1 10.3.0.2"]
    assert [candidate.speed for candidate in matching.candidates] == [10**9, 10**8]
    assert matching.left_out == [
        "node1 eth0: only a fallback, since node2 has no interface left for it"
    ]


def test_other_families_of_a_pair_come_before_other_pairings():
    ours, theirs = ([f"10.0.0.{n}/24 fd00::{n}/64 fe80::{n}/64", f"10.0.1.{n}/24"] for n in (1, 2))
    assert addresses(between(ours, theirs).candidates) == [
        "10.0.0.1 10.0.0.2",
        "10.0.1.1 10.0.1.2",
        "fd00::1 fd00::2",
        "fe80::1%eth0 fe80::2%eth0",
        "10.0.0.1 10.0.1.2",
        "10.0.1.1 10.0.0.2",
    ]


def test_a_bridge_with_the_same_address_on_both_hosts_is_never_tried():
    ours, theirs = (
        [nic(f"172.17.0.1/16 fe80::d:{n}/64", "docker0"), f"10.{n}.0.1/24 fe80::{n}/64"]
        for n in (1, 2)
    )
    matching = between(ours, theirs)
    assert addresses(matching.candidates) == ["10.1.0.1 10.2.0.1", "fe80::1%eth1 fe80::2%eth1"]
    assert matching.left_out == [f"node{n} docker0: both hosts have 172.17.0.1" for n in (1, 2)]


def test_a_nic_keeps_its_own_address_beside_a_shared_one():
    matching = between(["10.9.9.9/32 10.0.0.1/24"], ["10.9.9.9/32 10.0.0.2/24"])
    assert addresses(matching.candidates) == ["10.0.0.1 10.0.0.2"]


def test_hosts_with_no_family_in_common():
    matching = between(["10.0.0.1/24"], ["fd00::2/64"])
    assert matching.candidates == []
    assert matching.left_out[0] == "node1 eth0: node2 has no address of its kind"
    assert between([], []) == ([], 0, [], [])


def test_two_nics_on_one_subnet_are_bound_and_prefer_ipv6():
    ours, theirs = ([f"10.0.0.{n}{k}/24 fe80::{n}{k}/64" for k in (0, 1)] for n in (1, 2))
    candidates = between(ours, theirs).candidates
    assert addresses(candidates[:4]) == [
        "fe80::10%eth0 fe80::20%eth0",
        "fe80::11%eth1 fe80::21%eth1",
        "10.0.0.10 10.0.0.20",
        "10.0.0.11 10.0.0.21",
    ]
    assert [candidate.device for candidate in candidates[:4]] == ["eth0", "eth1"] * 2


def test_unequal_mtus_warn_and_stay():
    matching = between([nic("10.0.0.1/24", mtu=9000)], [nic("10.0.0.2/24", "ib0")])
    (warning,) = matching.warnings
    assert "node1 eth0 has an MTU of 9000, and node2 ib0 has 1500" in warning
    assert matching.matched == 1


def test_the_largest_hosts_keep_all_their_pairs():
    ours, theirs = (
        [f"10.0.{k}.{n}/24 fe80::{n}:{k}/64" for k in range(MAX_INTERFACES)] for n in (1, 2)
    )
    matching = between(ours, theirs[::-1])
    assert len(matching.candidates) == MAX_CANDIDATES
    assert matched(matching) == [f"10.0.{k}.1 10.0.{k}.2" for k in range(MAX_INTERFACES)]


def test_equally_good_nics_are_paired_in_order_at_the_largest_weights():
    ours, theirs = (
        [nic(f"10.0.{n}.{k + 1}/16", f"host{n}-{k}", speed=10**13) for k in range(MAX_INTERFACES)]
        for n in (1, 2)
    )
    expected = [f"10.0.1.{k + 1} 10.0.2.{k + 1}" for k in range(MAX_INTERFACES)]
    assert matched(between(ours, theirs)) == expected


def test_ties_do_not_depend_on_the_order_of_the_edges():
    rng, edges = random.Random(0), list(itertools.product(range(6), repeat=2))
    orders = [dict.fromkeys(rng.sample(edges, len(edges)), 1) for _ in range(20)]
    assert len({frozenset(heaviest_matching(weights)) for weights in orders}) == 1


def all_matchings(edges):
    for size in range(5):
        for some in itertools.combinations(edges, size):
            if len({row for row, _ in some}) == len({column for _, column in some}) == size:
                yield some


def random_host(rng, name):
    def address():
        subnet, last = rng.randrange(3), rng.randrange(1, 9)
        forms = [f"10.0.{subnet}.{last}/24", f"fd0{subnet}::{last}/64", f"fe80::{last}/64"]
        return rng.choices(forms, [4, 2, 1])[0]

    def random_nic():
        some = " ".join(address() for _ in range(rng.randint(1, 2)))
        return nic(some, mtu=rng.choice([1500, 9000]), speed=rng.choice([0, 10**8, 10**9]))

    return host(name, *(random_nic() for _ in range(rng.randrange(5))))


@pytest.mark.parametrize("seed", range(5))
def test_both_ends_agree_on_a_largest_matching(seed):
    def mirrored(c):
        ends = [address.partition("%")[0] for address in (c.source, c.destination)]
        return [(c.local_interface, ends[0]), (c.remote_interface, ends[1])]

    rng = random.Random(seed)
    for _ in range(100):
        one, other = random_host(rng, "node1"), random_host(rng, "node2")
        here, there = match(one, other, True), match(other, one, False)
        assert [*map(mirrored, here.candidates)] == [mirrored(c)[::-1] for c in there.candidates]
        assert here[1:] == there[1:]

        edges = [(c.local_interface, c.remote_interface) for c in here.candidates]
        possible = [set(some) for some in all_matchings(set(edges))]
        assert set(edges[: here.matched]) in possible
        assert here.matched == max(map(len, possible))
        own = {str(address.ip) for c in one.interfaces for address in c.parsed()}
        assert not own & {c.destination.partition("%")[0] for c in here.candidates}


@pytest.mark.parametrize("seed", range(5))
def test_no_matching_is_larger_or_heavier(seed):
    rng = random.Random(seed)
    for _ in range(60):
        edges = rng.sample(list(itertools.product(range(4), repeat=2)), rng.randrange(14))
        weights = {edge: rng.randrange(rng.choice([2, 100])) for edge in edges}
        worth = {
            frozenset(some): (len(some), sum(map(weights.get, some)))
            for some in all_matchings(edges)
        }
        assert worth[frozenset(heaviest_matching(weights))] == max(worth.values())
