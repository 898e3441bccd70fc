"""What a job asks the policy for, and what it gets."""

from msgspec import Struct


class Request(Struct, frozen=True):
    """The resources that one task of a job needs.

    Each variant gives the amounts of one rank: "cpus", "memory" in bytes, "gpus", or any name.
    "gpus" is a whole number, or a share of one GPU. The ranks start together, on one node if one is
    large enough, or else on several of one group. With `nodes` above 1 the job takes that many idle
    nodes whole, and its ranks are spread evenly. `group` keeps the job to that group's nodes.
    """

    variants: tuple[dict[str, float], ...]
    ranks: int = 1
    nodes: int = 1
    group: str | None = None


class Place(Struct, frozen=True):
    """The ranks that a task has on one node.

    If the variant has a share of a GPU, `shares` has a label for each rank. Running shares with the
    same label on a node use the same GPU. A label that none of them has means a free GPU.
    """

    node: str
    ranks: int
    shares: tuple[int, ...] = ()


class Start(Struct, frozen=True):
    """The decision to start one task. Each of its ranks gets `request.variants[variant]`."""

    job: int
    variant: int
    places: tuple[Place, ...]
