"""The messages that are stored, or that pass between two versions of ringway, keep their encoding.

released.txt has a line for each: its protocol, its tag, and its fields in order. `[]` marks one
that is encoded by position. A line never changes; a message may only gain fields with defaults.
"""

from pathlib import Path

import msgspec
import pytest

from ringway.comm.bootstrap import rendezvous
from ringway.control import messages as rank_messages
from ringway.control.framing import Message
from ringway.launch import messages as launch_messages
from ringway.launch.queue_agent import journal
from ringway.launch.queue_agent import messages as agent_messages
from ringway.scheduler import protocol

MODULES = {
    "rank": [rank_messages],
    "agent": [agent_messages, journal, launch_messages],
    "server": [protocol],
    "rendezvous": [rendezvous],
}
RELEASED = Path(__file__).with_name("released.txt").read_text().splitlines()


def by_tag(modules):
    found = [value for module in modules for value in vars(module).values()]
    kinds = [kind for kind in found if isinstance(kind, type) and issubclass(kind, Message)]
    return {
        kind.__struct_config__.tag + "[]" * kind.__struct_config__.array_like: kind
        for kind in kinds
    }


@pytest.mark.parametrize("line", RELEASED)
def test_a_released_message_keeps_its_tag_and_fields(line):
    name, tag, *released = line.split()
    fields = msgspec.structs.fields(by_tag(MODULES[name])[tag])
    assert [field.encode_name for field in fields[: len(released)]] == released
    assert not any(field.required for field in fields[len(released) :])
