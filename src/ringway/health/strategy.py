"""The ways to order a ring. Apart, so that the launcher can check a name without NumPy."""

from enum import StrEnum


class Strategy(StrEnum):
    BALANCED = "balanced"
    THERMAL = "thermal"
    LOAD = "load"
    POWER = "power"
    MEMORY = "memory"
    AVAILABILITY = "availability"
    SCHEDULING = "scheduling"
    SYNCHRONIZATION = "synchronization"

    @classmethod
    def _missing_(cls, value: object) -> None:
        raise ValueError(f"there is no strategy {value!r}; there are {', '.join(cls)}")

    @property
    def follows_links(self) -> bool:
        return self in (Strategy.BALANCED, Strategy.SYNCHRONIZATION)
