"""The backend of torch.distributed: `init_process_group("ringway")`.

Every `import torch` runs `register`, so this file loads nothing until a group is wanted.
"""

from typing import Any

__all__ = ["register"]

NAME = "ringway"


def register() -> None:
    """Make the backend known to PyTorch, which calls this itself unless autoloading is off."""
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])


def _create(options: Any, backend_options: object) -> object:
    from ringway.torch.group import ProcessGroupRingway

    return ProcessGroupRingway(options)
