"""Control messages over sockets and files, and Unix sockets between one user's processes."""

import io
import os
import socket
import struct
import uuid

import pytest

from ringway.control import framing, messages, unix
from ringway.control.connection import Connection, SendBuffer
from ringway.control.loop import Loop

NOTICE = messages.RankEnded(3, "exited with code 0")


@pytest.fixture
def ends():
    left, right = socket.socketpair()
    with (
        framing.Channel(left, messages.FailureCause) as sender,
        framing.Channel(right, messages.RankEnded) as receiver,
    ):
        yield sender, receiver


def test_messages_arrive_in_order_and_then_the_end(ends):
    sender, receiver = ends
    notices = [messages.RankEnded(rank, "x" * rank) for rank in range(20)]
    for notice in notices:
        sender.send(notice)
    sender.close()
    assert [receiver.receive() for _ in notices] == notices
    with pytest.raises(EOFError):
        receiver.receive()


def test_a_frame_may_arrive_byte_by_byte(ends):
    sender, receiver = ends
    sender.send(NOTICE)
    received = []
    for byte in receiver.socket.recv(1000):
        sender.socket.send(bytes([byte]))
        received += receiver.receive_ready()
    assert received == [NOTICE]


def test_descriptors_travel_and_are_not_inherited(ends, tmp_path):
    sender, receiver = ends
    with (tmp_path / "file").open("w") as file:
        sender.send(NOTICE, [file.fileno()])
        assert receiver.receive() == NOTICE
        (descriptor,) = receiver.descriptors
        assert os.path.sameopenfile(descriptor, file.fileno())
    assert not os.get_inheritable(descriptor)
    os.close(descriptor)


def test_a_message_of_another_kind_is_refused(ends):
    sender, receiver = ends
    sender.send(messages.FailureCause(0, (1,)))
    with pytest.raises(framing.ProtocolError, match="malformed"):
        receiver.receive()


def test_frames_are_bounded_at_both_ends(ends):
    sender, receiver = ends
    with pytest.raises(ValueError, match="over"):
        sender.send(messages.RankEnded(0, "x" * framing.MAX_FRAME))
    sender.socket.send(struct.pack("!I", framing.MAX_FRAME + 1))
    with pytest.raises(framing.ProtocolError, match="limit"):
        receiver.receive()


def test_a_send_buffer_never_blocks_and_sends_the_same_frames(ends):
    sender, receiver = ends
    loop = Loop()
    buffer = SendBuffer(loop, sender.socket)
    large = messages.RankEnded(0, "x" * 2_000_000)
    buffer.send(large)
    received = []
    while not received:
        loop.run_once(0)
        received = receiver.receive_ready()
    assert (received, buffer.backlog) == ([large], 0)


def test_a_connection_receives_what_an_earlier_read_has_left_and_then_the_end(ends):
    sender, receiver = ends
    sender.socket.sendall(framing.encode(NOTICE) * 2)
    receiver.receive()
    received = []
    connection = Connection(Loop(), receiver, received.append, lambda: received.append("end"))
    connection.receive_pending()
    assert received == [NOTICE]
    sender.close()
    connection.receive_pending()
    assert (received, connection.open) == ([NOTICE, "end"], False)


def test_a_frame_is_read_from_a_file_with_the_same_bounds():
    frame = framing.encode(NOTICE)
    assert framing.read(io.BytesIO(frame * 2), messages.RankEnded) == NOTICE
    for cut in (0, 3, -1):
        with pytest.raises(EOFError):
            framing.read(io.BytesIO(frame[:cut]), messages.RankEnded)
    with pytest.raises(framing.ProtocolError, match="limit"):
        framing.read(io.BytesIO(struct.pack("!I", framing.MAX_FRAME + 1)), messages.RankEnded)


def test_addresses_differ_by_job_and_role_and_hide_the_job():
    addresses = {unix.local_address(job, role) for job in ("one", "two") for role in ("a", "b")}
    assert len(addresses) == 4
    assert not any(b"one" in address for address in addresses)


def test_connecting_needs_a_listener():
    address = unix.local_address(uuid.uuid4().hex, "agent")
    assert unix.connect(address) is None
    with unix.listen(address) as listener, unix.connect(address) as a, unix.accept(listener) as b:
        a.send(b"x")
        assert b.recv(1) == b"x"


def test_both_ends_refuse_another_user(monkeypatch):
    address = unix.local_address(uuid.uuid4().hex, "agent")
    with unix.listen(address) as listener:
        other = os.geteuid() + 1
        monkeypatch.setattr(os, "geteuid", lambda: other)
        with pytest.raises(PermissionError, match="another user"):
            unix.connect(address)
        assert unix.accept(listener) is None
