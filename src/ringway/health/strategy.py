"""The ring strategies, in their own module so that the launcher can check one without NumPy."""

from enum import StrEnum


class Strategy(StrEnum):
    """A way to pick devices and order them as a ring."""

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
        """Whether the order depends on the bandwidths between the devices."""
        return self in (Strategy.BALANCED, Strategy.SYNCHRONIZATION)
