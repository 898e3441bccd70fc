"""The backend for torch.distributed: `init_process_group("ringway")`, and recovery from failures.

Importing this package does not load PyTorch.
"""

from typing import TYPE_CHECKING

from _ringway_torch import register
from ringway import lazy

if TYPE_CHECKING:
    from ringway.torch.recovery import agree, heal, init_process_group

__all__ = ["agree", "heal", "init_process_group", "register"]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy.exports(
        __name__, dict.fromkeys(["agree", "heal", "init_process_group"], "recovery")
    )
