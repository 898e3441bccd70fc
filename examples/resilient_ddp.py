"""Train with DistributedDataParallel while ranks die and are replaced.

    ringway run -n 3 --survive --restarts 1 examples/resilient_ddp.py

Then `kill -9` any of the processes that it names. All ranks end with the same weights.
"""

import argparse
import hashlib
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ringway
import ringway.torch


class Training:
    """Fits a small network to a function of 16 numbers."""

    def __init__(self) -> None:
        self.network = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1))
        self.optimizer = torch.optim.Adam(self.network.parameters(), lr=0.003)
        self.step = 0

    def catch_up(self, world: ringway.Group) -> None:
        """Copy the state of the rank that is furthest. DDP would copy only the weights."""
        steps = world.allgather_object(self.step)
        own = self.step, self.network.state_dict(), self.optimizer.state_dict()
        self.step, weights, moments = world.broadcast_object(own, root=steps.index(max(steps)))
        self.network.load_state_dict(weights)
        self.optimizer.load_state_dict(moments)

    def run(self, world: ringway.Group, steps: int) -> None:
        """Train to the end, or until a replacement wants to join."""
        model = DistributedDataParallel(self.network)
        while self.step < steps and not world.replacements_waiting:
            self.optimizer.zero_grad()
            self.loss(model).backward()
            ringway.torch.agree(True)  # so that all survivors take this step, or none
            self.optimizer.step()
            self.step += 1

    def loss(self, model: nn.Module) -> torch.Tensor:
        x = torch.randn(256, 16)
        return nn.functional.mse_loss(model(x), x.sin().sum(1, keepdim=True))

    def digest(self) -> str:
        weights = nn.utils.parameters_to_vector(self.network.parameters()).detach()
        return hashlib.sha256(weights.numpy().tobytes()).hexdigest()[:12]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    steps = parser.parse_args().steps

    torch.manual_seed(os.getpid())
    training = Training()  # first, so that the survivors need not wait for a replacement's
    world = ringway.torch.init_process_group()
    while True:
        try:
            training.catch_up(world)
            print(f"step {training.step}: process {os.getpid()}, one of {world.size}", flush=True)
            training.run(world, steps)
            if training.step == steps:
                break
        except ringway.RankFailedError as error:
            print(f"step {training.step}: {str(error).splitlines()[0]}", flush=True)
        world = ringway.torch.heal()

    print(f"loss {training.loss(training.network).item():.3f}, weights {training.digest()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
