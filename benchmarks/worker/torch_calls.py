"""Every kind of call of torch.distributed, on two ranks, with the results that it must give.

The tensors are PyTorch's own. One that wraps a NumPy array cannot be resized, which would spare a
backend the work of guarding its memory.
"""

from typing import NamedTuple

from benchmarks.worker.adapters import Adapter
from benchmarks.worker.flags import Flags
from benchmarks.worker.protocol import Reply, Turn
from benchmarks.worker.timing import BACK_TO_BACK, compile_loop

NBYTES = 8  # of `x` and `y`; `both` and `out` are twice as large


class Spelling(NamedTuple):
    """A call as source text. At its start, `x` and `both` hold the rank plus 1, and the rest 0."""

    text: str
    result: str  # the tensor that the call writes
    expected: tuple[list[int], list[int]]  # its values after one call, on each rank
    calls: int = 1  # how many calls the text makes


_COLLECTIVES = {
    "all_reduce": Spelling("x", "x", ([3, 3], [3, 3])),
    "reduce": Spelling("x, 0", "x", ([3, 3], [2, 2])),
    "broadcast": Spelling("x, 0", "x", ([1, 1], [1, 1])),
    "all_gather": Spelling("outs, x", "out", ([1, 1, 2, 2], [1, 1, 2, 2])),
    "all_gather_single": Spelling("out, x", "out", ([1, 1, 2, 2], [1, 1, 2, 2])),
    "reduce_scatter": Spelling("y, parts", "y", ([3, 3], [3, 3])),
    "reduce_scatter_single": Spelling("y, both", "y", ([3, 3], [3, 3])),
    "all_to_all_single": Spelling("out, both", "out", ([1, 1, 2, 2], [1, 1, 2, 2])),
    "barrier": Spelling("None", "x", ([1, 1], [2, 2])),
}

TORCH_CALLS = {
    "dist.send or recv": Spelling("recv(y, 0) if rank else send(x, 1)", "y", ([0, 0], [1, 1])),
    "dist.irecv or isend": Spelling(
        "one = irecv(y, peer); other = isend(x, peer); one.wait(); other.wait()",
        "y",
        ([2, 2], [1, 1]),
        calls=2,
    ),
} | {
    f"dist.{name}{label}": call._replace(text=f"{name}({call.text}{ending}")
    for name, call in _COLLECTIVES.items()
    for label, ending in (("", ")"), (", async", ", async_op=True).wait()"))
}


class TorchCall:
    """One of `TORCH_CALLS`, ready to be timed."""

    def __init__(self, name: str, adapter: Adapter, flags: Flags) -> None:
        import torch
        import torch.distributed as dist

        self._call = call = TORCH_CALLS[name]
        self._rank = adapter.rank
        self._flags = flags
        self._communicates = dist.get_backend() != "null"
        lengths = {"x": 2, "y": 2, "both": 4, "out": 4}
        self._tensors = {name: torch.zeros(length) for name, length in lengths.items()}
        functions = (*_COLLECTIVES, "send", "recv", "isend", "irecv")
        names = {function: getattr(dist, function) for function in functions} | self._tensors
        names["outs"] = list(self._tensors["out"].chunk(2))
        names["parts"] = list(self._tensors["both"].chunk(2))
        names |= {"rank": adapter.rank, "peer": adapter.rank ^ 1}
        self._loop = compile_loop(BACK_TO_BACK, call.text, names)

    def run(self, turn: Turn) -> Reply:
        flag_seconds = self._flags.exchange_seconds()
        for name, tensor in self._tensors.items():
            tensor.fill_(self._rank + 1 if name in ("x", "both") else 0)
        self._loop(1)  # This also fills the caches, which the other libraries' turns have emptied.
        got, expected = self._tensors[self._call.result].tolist(), self._call.expected[self._rank]
        wrong = sum(value != right for value, right in zip(got, expected, strict=True))
        self._tensors["x"].zero_()  # A sum in place then stays finite.
        self._flags.sync()
        seconds = self._loop(turn.calls) / (turn.calls * self._call.calls)
        self._flags.sync()
        return Reply(seconds, flag_seconds, wrong if self._communicates else 0)
