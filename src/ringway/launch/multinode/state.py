"""What a coordinator knows of its job, and makes of the loss of a node. There is no I/O here."""

import signal
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import asdict, replace

from ringway.control import messages
from ringway.launch.messages import NodeStatus, RankExit, RankRange, Report


class JobState:
    def __init__(self, shares: Sequence[RankRange], names: Sequence[str]) -> None:
        self._names = names
        self._running = [{(rank, 0) for rank in share.ranks} for share in shares]  # by node
        self._newcomers: set[messages.Who] = set()  # the replacements that a group has taken in
        self._endings: dict[messages.Who, RankExit] = {}  # in the order in which they became known
        self._reports: list[Report] = []
        self._standings = [NodeStatus()] * len(shares)
        self._counts: Counter[str] = Counter()  # of the nodes on which each fact holds
        for share in shares:
            self.stand(share.node, NodeStatus.initial())

    def stand(self, node: int, standing: NodeStatus) -> None:
        self._counts.subtract(asdict(self._standings[node]))
        self._counts.update(asdict(standing))
        self._standings[node] = standing

    def elsewhere(self, node: int) -> NodeStatus:
        """What holds on any node but that one."""
        own = asdict(self._standings[node])
        return NodeStatus(**{fact: self._counts[fact] > holds for fact, holds in own.items()})

    def grant(self, node: int, who: messages.Who) -> None:
        self._running[node].add(who)

    def refund(self, node: int, incarnation: int) -> None:
        self._running[node] = {who for who in self._running[node] if who[1] != incarnation}

    def admit(self, newcomers: Sequence[messages.Who]) -> None:
        self._newcomers.update(newcomers)

    def end(self, node: int, ending: RankExit) -> None:
        """A later word on the same process keeps the first one's place in the order."""
        self._running[node].discard((ending.rank, ending.incarnation))
        self._endings[ending.rank, ending.incarnation] = replace(ending, node=self._names[node])

    def close(self, node: int, report: Report) -> None:
        self._reports.append(report)
        for ending in report.exits:
            self.end(node, ending)
        self._retire(node, failed_before_init=False, failing=False)

    def lose(self, node: int, how: str, *, forced: bool, survive: bool) -> list[RankExit]:
        """The endings of the processes that the node has taken with it."""
        lost = [
            RankExit(
                rank,
                -signal.SIGKILL,
                forced,
                incarnation,
                joined=not incarnation or (rank, incarnation) in self._newcomers,
                lost=f"{self._names[node]} {how}",
            )
            for rank, incarnation in sorted(self._running[node])
        ]
        for ending in lost:
            self.end(node, ending)
        failed_before_init = self._standings[node].initializing
        self._retire(
            node, failed_before_init=failed_before_init, failing=bool(lost) and not survive
        )
        return lost

    def report(self, number: int | None, refusal: str | None) -> Report:
        """`number` is the signal that has stopped the whole job, if the coordinator knows of one."""
        reports = self._reports
        if number is None and reports and all(report.signal for report in reports):
            number = reports[0].signal
        called_init = self._counts["called_init"] > 0
        return Report(
            list(self._endings.values()),
            {rank: culprits for report in reports for rank, culprits in report.blame.items()},
            number,
            refusal,
            called_init,
            called_init and self._counts["failed_before_init"] > 0,
            {card: why for report in reports for card, why in report.failed_gpus.items()},
        )

    def _retire(self, node: int, *, failed_before_init: bool, failing: bool) -> None:
        last = self._standings[node]
        lasting = NodeStatus(
            called_init=last.called_init,
            failed_before_init=last.failed_before_init or failed_before_init,
            failing=last.failing or failing,
        )
        self.stand(node, lasting)
