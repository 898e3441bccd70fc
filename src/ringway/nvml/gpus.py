"""The cards, and which of them CUDA shows to a process."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple


class NvLink(NamedTuple):
    up: bool
    version: int | None  # as the driver numbers it, which newer ones do not by generation
    remote: str | None  # the far end's PCI bus id
    to_switch: bool | None


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """What could not be read is None or empty. Only a survey reads the fields from `memory` on."""

    nvml_index: int
    uuid: str | None = None  # of the MIG instance, if only that is visible
    parent: str | None = None  # the UUID of the card that holds the MIG instance
    index: int = 0  # the place among the visible cards, as in "cuda:0"
    name: str | None = None
    bus_id: str | None = None  # as sysfs writes it: "0000:3b:00.0"
    capability: tuple[int, int] | None = None
    speed: int | None = None  # cores times their top clock in MHz
    instances: Mapping[str, str] = field(default_factory=dict)  # MIG UUIDs, by each of their names
    problem: str | None = None  # why the card is lost or silent

    memory: int | None = None  # bytes
    pcie_generation: int | None = None  # the most that card and slot allow; idle links slow down
    pcie_width: int | None = None
    cpus: tuple[int, ...] = ()
    numa_node: int | None = None
    nvlinks: tuple[NvLink, ...] = ()
    ancestors: Mapping[str, str] = field(default_factory=dict)  # by id: PIX, PXB, PHB, NODE or SYS

    @property
    def id(self) -> str:
        """The UUID, or a makeshift for a card that is too sick to tell it."""
        return self.uuid or f"GPU-unknown-{self.nvml_index}"


def visible(cards: Sequence[Gpu], environ: Mapping[str, str]) -> list[Gpu]:
    """The cards that CUDA shows to a process with this environment, in CUDA's order."""
    chosen = _cuda_order(cards, environ.get("CUDA_DEVICE_ORDER"))
    if (entries := environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        chosen = _select(chosen, [entry.strip() for entry in entries.split(",")])
    return [replace(card, index=index) for index, card in enumerate(chosen)]


def _cuda_order(cards: Sequence[Gpu], order: str | None) -> list[Gpu]:
    ordered = list(cards)
    if all(card.bus_id for card in cards):
        ordered.sort(key=lambda card: card.bus_id or "")
    # By default the fastest come first. CUDA does not publish its measure, so this is an estimate.
    if order != "PCI_BUS_ID" and len({card.name for card in cards}) > 1:
        if all(card.speed for card in cards):
            ordered.sort(key=lambda card: card.speed or 0, reverse=True)
        elif all(card.capability for card in cards):
            ordered.sort(key=lambda card: card.capability or (0, 0), reverse=True)
    return ordered


def _select(cards: list[Gpu], entries: list[str]) -> list[Gpu]:
    """The list ends at the first invalid entry, and the first decides between indices and UUIDs."""
    by_uuid = entries[0].startswith(("GPU-", "MIG-"))
    nameless = [card for card in cards if card.uuid is None]
    chosen: dict[str, Gpu] = {}
    for entry in entries:
        card = _by_uuid(cards, entry, nameless) if by_uuid else _by_index(cards, entry)
        if card is None:
            break
        if card.id in chosen:
            return []  # CUDA does not start at all
        chosen[card.id] = card
    return list(chosen.values())


def _by_index(cards: list[Gpu], entry: str) -> Gpu | None:
    number = re.match(r"\+?0*([0-9]{1,9})", entry)  # like strtoul, which ignores what follows
    return cards[int(number[1])] if number and int(number[1]) < len(cards) else None


def _by_uuid(cards: list[Gpu], entry: str, nameless: list[Gpu]) -> Gpu | None:
    if not entry.startswith(("GPU-", "MIG-")):
        return None
    found = {card.id: card for card in cards if (card.uuid or "").startswith(entry)}
    for card in cards:
        for name, uuid in card.instances.items():
            if name.startswith(entry):
                found[uuid] = replace(card, uuid=uuid, parent=card.uuid)
    if not found and nameless:  # to end the list here would hide the healthy cards after it
        return replace(nameless.pop(0), uuid=entry)
    return found.popitem()[1] if len(found) == 1 else None
