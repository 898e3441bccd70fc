"""Finding, selecting and checking network interfaces, and listening on them."""

import errno
import socket
from types import SimpleNamespace

import msgspec
import psutil
import pytest

from ringway.comm.net import routes
from ringway.comm.net.interfaces import (
    MAX_ADDRESSES,
    MAX_INTERFACES,
    Interface,
    check,
    discover,
    parse_selection,
    sharing_a_subnet,
)
from ringway.comm.net.matching import HostInterfaces


def v4(address, netmask="255.255.255.0"):
    return SimpleNamespace(family=socket.AF_INET, address=address, netmask=netmask)


def v6(address):
    return SimpleNamespace(family=socket.AF_INET6, address=address, netmask="ffff:ffff:ffff:ffff::")


def state(isup=True, mtu=1500, speed=0, flags="up,running"):
    return SimpleNamespace(isup=isup, mtu=mtu, speed=speed, flags=flags)


@pytest.fixture
def machine(monkeypatch):
    """What psutil reports, for a test to add to."""
    hardware = SimpleNamespace(family=socket.AF_PACKET, address="02:00:00:00:00:01", netmask=None)
    addresses = {
        "lo": [v4("127.0.0.1", "255.0.0.0")],
        "eth0": [v4("10.0.0.1"), v6("fd00::1"), v6("fe80::1%eth0"), hardware],
        "eth0:1": [v4("10.0.9.1", None)],
        "eth1": [v4("10.0.1.1"), v6("fe80::2%eth1")],
        "ib0": [v4("192.168.0.1", "255.255.0.0")],
        "eth2": [v4("10.0.2.1")],
        "eth3": [hardware],
    }
    states = {
        "lo": state(flags="up,loopback,running"),
        "eth0": state(mtu=9000, speed=10000),
        "eth1": state(),
        "ib0": state(),
        "eth2": state(isup=False, flags="broadcast"),
        "eth3": state(),
    }
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: addresses)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: states)
    return addresses, states


def test_what_is_found_and_why_the_rest_is_left_out(machine):
    usable, left_out = discover("")
    addresses = ("10.0.0.1/24", "fd00::1/64", "fe80::1/64", "10.0.9.1/32")
    assert usable == [
        Interface("eth0", addresses, 9000, 1_250_000_000),
        Interface("eth1", ("10.0.1.1/24", "fe80::2/64")),
        Interface("ib0", ("192.168.0.1/16",)),
    ]
    assert left_out == {"lo": "loopback", "eth2": "down", "eth3": "no address"}


@pytest.mark.parametrize(
    ("selection", "names"),
    [
        ("eth1", "eth1"),
        (" eth1 , ib0 ", "eth1 ib0"),
        ("eth*", "eth0 eth1"),
        ("^eth*", "ib0"),
        ("eth*,^eth0", "eth1"),
        ("^eth0,ib0", "eth1"),
        ("^eth0,^ib0", "eth1"),
        ("10.0.0.0/16", "eth0 eth1"),
        ("192.168.0.1", "ib0"),
        ("fd00::/8", "eth0"),
        ("^10.0.1.0/24", "eth0 ib0"),
        ("^0.0.0.0/0", "eth0"),
        ("wlan0", ""),
    ],
)
def test_selection(machine, selection, names):
    usable, left_out = discover(selection)
    assert [interface.name for interface in usable] == names.split()
    for name in {"eth0", "eth1", "ib0"} - set(names.split()):
        assert left_out[name] == f"excluded by the setting interfaces ({selection})"


def test_a_subnet_selects_addresses(machine):
    assert discover("10.0.9.0/24").usable[0].addresses == ("10.0.9.1/32",)


@pytest.mark.parametrize(
    "text", ["^", "eth0,", "eth0,,eth1", "eth0 eth1", "10.0.0.0/33", "10.0.0", "^^a", "fd00:::1"]
)
def test_a_bad_selection(text):
    with pytest.raises(ValueError, match="is not a name, a pattern or a subnet"):
        parse_selection(text)


def test_a_host_of_containers_publishes_its_real_nics_and_a_valid_record(machine):
    addresses, states = machine
    for number in range(100):
        addresses[f"cali{number}"], states[f"cali{number}"] = [v6(f"fe80::1:{number}")], state()
    addresses["ib0"] += [v4(f"192.168.1.{number}") for number in range(1, 50)]
    usable, left_out = discover("")
    check(usable)
    assert [interface.name for interface in usable[:3]] == ["eth0", "eth1", "ib0"]
    assert left_out["cali99"] == f"only {MAX_INTERFACES} interfaces are used"


def test_this_machines_record_survives_the_wire():
    usable, left_out = discover("")
    received = msgspec.msgpack.decode(msgspec.msgpack.encode(usable), type=list[Interface])
    check(received)
    assert (received, left_out["lo"]) == (usable, "loopback")


GOOD = ("10.0.0.1/24",)


@pytest.mark.parametrize(
    ("record", "shown"),
    [
        ([Interface(f"e{n}", GOOD) for n in range(MAX_INTERFACES + 1)], "interfaces are more"),
        ([Interface("eth0", GOOD)] * 2, "the same name"),
        ([Interface("", GOOD)], "not the name"),
        ([Interface("x" * 10**6, GOOD)], "not the name"),
        ([Interface("eth0\n", GOOD)], "not the name"),
        ([Interface("eth0", ())], "has 0 addresses"),
        ([Interface("eth0", GOOD * (MAX_ADDRESSES + 1))], "addresses, not 1 to"),
        ([Interface("eth0", GOOD, mtu=-1)], "MTU of -1"),
        ([Interface("eth0", GOOD, speed=-1)], "speed of -1"),
        ([Interface("eth0", GOOD, speed=2**63)], "speed of"),
        *(
            ([Interface("eth0", (text,))], "not a unicast address with a prefix")
            for text in ["node1/24", "10.0.0.1", "10.0.0.1/40", "127.0.1.1/8", "fe80::1%e/64"]
        ),
    ],
)
def test_a_malformed_record(record, shown):
    with pytest.raises(ValueError, match=shown) as raised:
        check(record)
    assert len(str(raised.value)) < 200


def test_link_local_addresses_do_not_make_a_shared_subnet():
    nics = [
        Interface("eth0", ("10.0.0.1/24", "10.0.0.9/24", "fe80::1/64")),
        Interface("eth1", ("10.0.1.1/24", "fe80::2/64")),
    ]
    assert sharing_a_subnet(nics) == set()
    assert sharing_a_subnet([*nics, Interface("eth2", ("10.0.1.2/25",))]) == {"eth1", "eth2"}


def test_one_listener_serves_if_binding_to_nics_is_refused(monkeypatch):
    class Refusing(socket.socket):
        def setsockopt(self, level, option, value):
            if (level, option) == (socket.SOL_SOCKET, socket.SO_BINDTODEVICE):
                raise PermissionError(errno.EPERM, "Operation not permitted")
            super().setsockopt(level, option, value)

    monkeypatch.setattr(socket, "socket", Refusing)
    (listener,) = routes.listen_on([Interface("a", GOOD), Interface("b", ("10.0.0.2/24",))])
    with listener, socket.create_connection(("127.0.0.1", listener.getsockname()[1])) as client:
        accepted, (_, port, *_) = listener.accept()
        accepted.close()
        assert port == client.getsockname()[1]


def test_the_loopback_listener_is_closed_to_other_hosts():
    (listener,) = routes.listen([HostInterfaces("node1", [])], 0)
    with listener:
        assert listener.getsockname()[0] == "127.0.0.1"
