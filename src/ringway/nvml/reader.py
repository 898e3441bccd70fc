"""Read all the visible cards at once, each through a process of its own."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

from ringway.nvml.gpus import Gpu, NvLink, visible
from ringway.nvml.probe import Probe, end, wait
from ringway.settings import Settings

_IDENTITY = ("uuid", "name", "bus_id", "capability", "speed", "instances")
_MEASURES = (
    *("temperature", "power", "power_limit", "memory_total", "memory_free", "utilization"),
    *("slowdown", "memory_errors", "remap_failed", "silence", "lost"),
)


class Survey(NamedTuple):
    gpus: list[Gpu]
    problem: str | None  # why the driver could not be asked. Having none is no problem


class Reader:
    """Its processes last from the first `read` to `close`, and catch the Xids in between.

    `environ` says which cards are visible. One thread at a time may use a reader.
    """

    def __init__(
        self, environ: Mapping[str, str] = os.environ, deadline: float = Settings.health_deadline
    ) -> None:
        self.problem: str | None = None  # why the last read could not ask the driver
        self._environ = dict(environ)
        self._deadline = deadline
        self._counter = self._probe()
        self._probes: dict[int, Probe] = {}  # by NVML's index
        self._identities: dict[int, dict[str, Any]] | None = None

    def read(self) -> list[tuple[Gpu, dict[str, Any]]]:
        """Each visible card with what was measured, by the names of `ringway.health.Readings`."""
        found = []
        for card in self._ask("measure", retry=True):
            answer = self._answer(card)
            measures = {name: answer[name] for name in _MEASURES if name in answer}
            found.append((card, measures | {"xids": tuple(self._probes[card.nvml_index].xids)}))
        if silence := self._counter.answer.get("silence"):  # there are cards, but how many?
            return [(Gpu(nvml_index=0), {"silence": silence})]
        return found

    def forget_xids(self, card: Gpu) -> None:
        """Drop those that `read` has given so far."""
        if card.nvml_index in self._probes:
            self._probes[card.nvml_index].xids.clear()

    def survey(self) -> Survey:
        """What was silent at the last read is not waited for again."""
        asked = self._ask("locate", retry=False)
        cards = [_located(card, self._answer(card)) for card in asked]
        # Asking about a sick card would make the asker hang too.
        well = [card.nvml_index for card in cards if not card.problem]
        for index in set(well):
            self._probes[index].ask(("relate", [other for other in well if other != index]))
        wait(list(self._probes.values()))
        for at, card in enumerate(cards):
            levels = dict(self._answer(card).get("ancestors", ()))
            known = {c.id: levels[c.nvml_index] for c in cards if c.nvml_index in levels}
            cards[at] = replace(card, ancestors=known)
        return Survey(cards, self.problem or self._counter.answer.get("silence"))

    def close(self) -> None:
        """End the processes. A later read starts new ones."""
        end([self._counter, *self._probes.values()])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _probe(self) -> Probe:
        return Probe({**os.environ, **self._environ}, self._deadline)

    def _count(self) -> None:
        count = 0
        if self._environ.get("CUDA_VISIBLE_DEVICES", "all").strip():
            self._counter.ask(("count",))
            wait([self._counter])
            end([self._counter])
            answer = self._counter.answer
            if "count" not in answer:
                self.problem = answer.get("unasked")
                return
            count = answer["count"]
            answer.clear()  # with no library, the process ends by itself once it has said so
        self._identities = {index: {} for index in range(count)}
        self._probes = {index: self._probe() for index in range(count)}

    def _ask(self, request: str, *, retry: bool) -> list[Gpu]:
        self.problem = None
        if self._identities is None and (retry or "silence" not in self._counter.answer):
            self._count()
        identities = self._identities or {}
        for index, probe in self._probes.items():
            if retry or "silence" not in probe.answer:
                probe.ask(("attach", index, identities[index].get("uuid")), (request,))
        wait(list(self._probes.values()))
        # A lost card's handle would be stale after a reset, and an open one prevents the reset.
        end([probe for probe in self._probes.values() if "lost" in probe.answer])

        for index, probe in self._probes.items():
            answer = probe.answer
            identities[index] |= {name: answer[name] for name in _IDENTITY if name in answer}
            self.problem = answer.get("unasked", self.problem)
            if "foreign" in answer:
                del identities[index]
        cards = visible([_card(*each) for each in identities.items()], self._environ)

        # Cards that are not ours need no process, and their faults must not delay us again.
        ours = {card.nvml_index for card in cards}
        end([self._probes.pop(index) for index in self._probes.keys() - ours])
        # A nameless card that tells its UUID at last can change which are ours.
        self._probes |= {index: self._probe() for index in ours - self._probes.keys()}
        return cards

    def _answer(self, card: Gpu) -> dict[str, Any]:
        answer = self._probes[card.nvml_index].answer
        if card.parent is None:
            return answer
        own = answer.get("instance_memory", {}).get(card.uuid, {})
        return {**answer, "memory_total": None, "memory_free": None, **own}


def survey(
    environ: Mapping[str, str] = os.environ, deadline: float = Settings.health_deadline
) -> Survey:
    """The visible cards in CUDA's order, with how they are wired. Empty if there is no driver."""
    with Reader(environ, deadline) as reader:
        return reader.survey()


def _card(nvml_index: int, identity: dict[str, Any]) -> Gpu:
    card = Gpu(nvml_index=nvml_index, **identity)
    return replace(card, capability=card.capability and (card.capability[0], card.capability[1]))


def _located(card: Gpu, answer: dict[str, Any]) -> Gpu:
    return replace(
        card,
        problem=answer.get("lost") or answer.get("silence") or answer.get("unasked"),
        memory=answer.get("memory_total"),
        pcie_generation=answer.get("pcie_generation"),
        pcie_width=answer.get("pcie_width"),
        cpus=tuple(answer.get("cpus", ())),
        numa_node=answer.get("numa_node"),
        nvlinks=tuple(NvLink(*link) for link in answer.get("nvlinks", ())),
    )
