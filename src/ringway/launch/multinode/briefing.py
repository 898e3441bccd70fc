"""Makes each agent's `Start` out of the owner's. There is no I/O here."""

import os
import sys
from collections.abc import Sequence

from msgspec.structs import replace

from ringway.launch.backends.client import ClusterNode
from ringway.launch.messages import NodeSpec, Start, rank_ranges


def brief(
    start: Start, nodes: Sequence[ClusterNode], port: int | None, has_stdin: bool
) -> list[Start]:
    """`port` is free on the first node."""
    spread = start.cluster
    assert spread is not None
    ours = {os.fsdecode(name): os.fsdecode(text) for name, text in start.environment.items()}
    rendezvous = {"MASTER_ADDR": nodes[0].address} | ({"MASTER_PORT": str(port)} if port else {})
    chosen = {
        name: ours[name] for name in map(os.fsdecode, spread.explicit_variables) if name in ours
    }
    program, *arguments = start.command
    is_our_python = program == os.fsencode(sys.executable)

    starts = []
    for node, share in zip(nodes, rank_ranges([node.ranks for node in nodes]), strict=True):
        variables = rendezvous | node.environment(ours) | chosen
        posting = NodeSpec(
            share,
            node.name,
            spread.folder,
            spread.umask,
            node.cpus,
            spread.node_timeout,
            has_stdin and share.node == 0,
        )
        starts.append(
            replace(
                start,
                command=[os.fsencode(node.python) if is_our_python else program, *arguments],
                environment={os.fsencode(name): os.fsencode(v) for name, v in variables.items()},
                cluster=None,
                node=posting,
            )
        )
    return starts
