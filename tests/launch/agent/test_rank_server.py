"""What the agent makes of its ranks' messages, each of which comes on a connection of its own."""

import uuid
from contextlib import closing

import pytest

from ringway.control import framing, messages, unix
from ringway.control.loop import Loop
from ringway.launch.agent import rank_server
from ringway.launch.agent.workers import WorkerTable

BLAME, HEALED = messages.FailureCause(1, (0,), ()), messages.GroupHealed(1, ())


@pytest.mark.parametrize(
    ("first", "second", "blame"), [(BLAME, HEALED, {}), (HEALED, BLAME, {1: (0,)})]
)
def test_messages_count_in_the_order_sent(monkeypatch, first, second, blame):
    job, roster, accept = uuid.uuid4().hex, WorkerTable(2), unix.accept

    def connect():
        return framing.Channel(unix.connect(unix.agent_address(job)), None)

    def accept_after_losing_the_core(listener):
        if board._visitors:  # the first is admitted, and had said nothing yet
            monkeypatch.undo()
            early.send(first)
            with connect() as late:
                late.send(second)
        return accept(listener)

    board = rank_server.RankServer(Loop(), job, roster, lambda life, reason: None)
    with closing(board), connect() as early:
        monkeypatch.setattr(unix, "accept", accept_after_losing_the_core)
        board.catch_up()
        board.catch_up()
    assert roster.blame == blame
