"""How a process group joins and leaves a job. Only this file uses the private parts of `Group`."""

import contextlib
import math
import warnings
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.constants import default_pg_timeout

from ringway import errors
from ringway.comm.exit_hooks import raise_at_exit
from ringway.comm.group import Group
from ringway.comm.job import join_through_store
from ringway.comm.subgroups import group_id
from ringway.torch.message_store import MessageStore, Messenger, meet
from ringway.torch.replacements import refuse_lone_replacement

_CENTURY = 3e9  # seconds; a longer timeout would overflow the nanoseconds of PyTorch's clocks

# How often each world has been made the default group, so that no use gets another's mail.
_uses: WeakKeyDictionary[Group, int] = WeakKeyDictionary()


class Membership:
    """This rank's place in one group."""

    def __init__(self, group: Group, use: int, *, owns_job: bool) -> None:
        self.group = group
        self.use = use  # tells it from earlier groups under the same prefix of the store
        self.handle = group._handle
        self.outstanding = group._outstanding
        self.store: Store | None = None  # one written in Python, which PyTorch does not keep alive
        self._job = group._job
        self._owns_job = owns_job
        self._subgroups: Counter[object] = Counter()  # PyTorch may use a name again

    @property
    def timeout(self) -> timedelta:
        """The group's, or PyTorch's default if it has none."""
        seconds = self.handle.timeout
        return (
            timedelta(seconds=min(seconds, _CENTURY)) if seconds < math.inf else default_pg_timeout
        )

    @classmethod
    def in_new_job(cls, store: Store, rank: int, size: int, timeout: timedelta) -> "Membership":
        if size > 1:
            refuse_lone_replacement()
        # A store may outlive a group, as torchrun's does, and PyTorch uses its prefixes again.
        use = store.add(f"uses/{rank}", 1)
        fresh: Any = PrefixStore(f"{use}/", store)  # its stubs forget that `set` takes bytes
        job = join_through_store(fresh, rank, size, timeout=timeout.total_seconds())
        return cls(job.world, use, owns_job=True)

    @classmethod
    def in_world(cls, world: Group, *, owns_job: bool) -> "Membership":
        """A place in a world that is there already, with a store that needs nothing else."""
        _uses[world] = _uses.get(world, 0) + 1
        place = cls(world, _uses[world], owns_job=owns_job)
        mail = Messenger(place.handle, place.outstanding, place.use)
        place.store = MessageStore(mail, world.rank, world.size, place.timeout)
        return place

    def in_subgroup(self, name: str, ranks: tuple[int, ...], timeout: timedelta) -> "Membership":
        """A place in a new group of the same job, and so on the same engine."""
        world = self.group
        self._subgroups[name, ranks] += 1
        use = self._subgroups[name, ranks]
        identity = group_id("torch", world._identity, self.use, name, ranks, use)
        group = world._subgroup(tuple(world._peers[rank] for rank in ranks), identity)
        group._handle.timeout = timeout.total_seconds()
        try:
            # Nobody may use the group before all have opened it.
            meet(Messenger(self.handle, self.outstanding, identity), world.rank, ranks, timeout)
        except BaseException:
            group.close()
            raise
        return Membership(group, identity, owns_job=False)

    def heal(self, subgroups: Sequence["Membership"]) -> "Membership":
        """A place in the healed world, which takes over the job. The subgroups end."""
        for place in subgroups:  # first, since a survivor may be waiting for this rank in one
            place.handle.revoke_if_member_failed()
            place.group._resign()
        self.group.heal()
        for place in subgroups:
            with contextlib.suppress(errors.Error):
                place.group.close()
        owned, self._owns_job = self._owns_job, False
        return Membership.in_world(self._job.world, owns_job=owned)

    def leave(self) -> None:
        """Finish what is under way, and close the group. The world of `ringway.init()` stays."""
        try:
            if self._owns_job:
                self._job.leave()
            elif not self.group._is_world:
                self.group.close()
        except errors.Error as error:
            # Raising would leave PyTorch with half its groups destroyed, unable to start again.
            warnings.warn(f"ringway: {error}", RuntimeWarning, stacklevel=4)
            if not isinstance(error, errors.DeadlineError):  # the rank that timed out has raised
                raise_at_exit(error)

    def abort(self) -> None:
        """Make all calls on the group fail, here and on the other ranks."""
        if self._owns_job:
            self._job.leave(errors.Error("the process group was aborted"))
        else:
            self.handle.interrupt()
