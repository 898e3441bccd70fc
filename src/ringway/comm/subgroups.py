"""How the ranks of a group make new groups of it, and name them."""

import hashlib
from typing import TYPE_CHECKING

import numpy as np

from ringway.comm import arguments
from ringway.comm.collectives import Purpose

if TYPE_CHECKING:
    from ringway.comm.group import Group


def group_id(*origin: object) -> int:
    """A group's name in the engine. Ranks derive it alike, so they need not agree on one."""
    return int.from_bytes(hashlib.blake2b(repr(origin).encode(), digest_size=8).digest())


def split(parent: "Group", color: int | None, key: int) -> "Group | None":
    own = [color is not None, 0 if color is None else arguments.integer(color, "color")]
    own.append(arguments.integer(key, "key"))
    if not all(-(2**63) <= number < 2**63 for number in own):
        raise ValueError(f"color={color} and key={key} must fit 64 bits")
    calls = parent._collectives.on_behalf_of(Purpose.SPLIT)
    wishes = calls.allgather(np.array(own, np.int64), None, None).run().tolist()
    parent._splits += 1
    group = None
    with calls.committed():
        if color is not None:
            ranks = [rank for rank, wish in enumerate(wishes) if wish[:2] == own[:2]]
            ranks.sort(key=lambda rank: wishes[rank][2])
            peers = tuple(parent._peers[rank] for rank in ranks)
            group = parent._subgroup(peers, group_id(parent._identity, parent._splits))
        try:
            calls.barrier().run()  # nobody uses the group before all have opened it
        except BaseException:
            if group is not None:  # the barrier may have let other ranks go on to use it
                group._handle.interrupt()
                group.close()
            raise
    return group
