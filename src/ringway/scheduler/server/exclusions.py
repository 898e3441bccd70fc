"""Keeps a job off the workers that could not start it, as when they lack its program or folder.

Or one such worker, which is always free, would fail all of an array's tasks. To the policy it is a
resource that the job needs, and that only the other workers have.
"""

from collections.abc import Collection

from msgspec.structs import replace

from ringway.scheduler.policy import Request
from ringway.scheduler.records import Amounts

_PLENTY = 1e6


class Exclusions:
    def __init__(self) -> None:
        self._reasons: dict[int, dict[str, str]] = {}  # by job and worker

    def add(self, job: int, worker: str, reason: str) -> None:
        self._reasons.setdefault(job, {})[worker] = reason

    def remove(self, job: int, worker: str) -> None:
        del self._reasons[job][worker]

    def keep_only(self, jobs: Collection[int]) -> bool:
        """Whether any was dropped."""
        before, self._reasons = self._reasons, {j: r for j, r in self._reasons.items() if j in jobs}
        return len(self._reasons) < len(before)

    def reasons(self, job: int) -> list[str]:
        return list(self._reasons.get(job, {}).values())

    def offer(self, worker: str) -> Amounts:
        return {_name(job): _PLENTY for job, bad in self._reasons.items() if worker not in bad}


def picky(job: int, request: Request) -> Request:
    return replace(request, variants=tuple(need | {_name(job): 1} for need in request.variants))


def _name(job: int) -> str:
    return f"(worker that can start job {job})"
