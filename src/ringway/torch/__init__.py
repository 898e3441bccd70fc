"""The backend of torch.distributed: `init_process_group("ringway")`, and going on after a failure.

This file loads nothing until a group is wanted.
"""

from typing import TYPE_CHECKING

from _ringway_torch import NAME as NAME
from _ringway_torch import register
from ringway import lazy

if TYPE_CHECKING:
    from ringway.torch.recovery import agree, heal, init_process_group

__all__ = ["agree", "heal", "init_process_group", "register"]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy.exports(
        __name__, dict.fromkeys(["agree", "heal", "init_process_group"], "recovery")
    )
