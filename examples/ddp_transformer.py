"""Train a small transformer with DistributedDataParallel, and report the time per step.

    ringway run -n 2 examples/ddp_transformer.py --backend ringway

It learns to count: every sequence goes up by one from a random start.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

WORDS, WIDTH, LAYERS, LENGTH, BATCH = 256, 256, 4, 32, 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="ringway")
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()

    dist.init_process_group(options.backend)
    torch.manual_seed(dist.get_rank())
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True)
    blocks = nn.TransformerEncoder(layer, LAYERS)
    network = nn.Sequential(nn.Embedding(WORDS, WIDTH), blocks, nn.Linear(WIDTH, WORDS))
    model = DistributedDataParallel(network)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)

    seconds = []
    for _ in range(options.steps):
        tokens = (torch.randint(WORDS, (BATCH, 1)) + torch.arange(LENGTH)) % WORDS
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(tokens).transpose(1, 2), (tokens + 1) % WORDS)
        loss.backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)

    if dist.get_rank() == 0:
        print(f"loss: {loss.item():.3f}")
        print(f"{1000 * statistics.median(seconds):.3f} ms per step")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
