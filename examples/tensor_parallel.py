"""Decode token by token with a transformer whose layers are split among the ranks.

    ringway run -n 2 examples/tensor_parallel.py --backend ringway

Each rank has some of the attention heads and some of the hidden units, so a layer needs two small
allreduces per token. The weights are random, and the same for any number of ranks.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

WORDS, WIDTH, HEADS, LAYERS = 256, 256, 8, 4
HEAD = WIDTH // HEADS


def weights(rows: int, columns: int) -> Tensor:
    return torch.randn(rows, columns) / columns**0.5


def own_part(whole: Tensor, dim: int) -> Tensor:
    return whole.chunk(dist.get_world_size(), dim)[dist.get_rank()].contiguous()


def summed(partial: Tensor) -> Tensor:
    dist.all_reduce(partial)
    return partial


class Layer:
    def __init__(self, length: int) -> None:
        self.project = torch.cat([own_part(weights(WIDTH, WIDTH), 0) for _ in "qkv"])
        self.mix = own_part(weights(WIDTH, WIDTH), 1)
        self.up = own_part(weights(4 * WIDTH, WIDTH), 0)
        self.down = own_part(weights(WIDTH, 4 * WIDTH), 1)
        self.cache = own_part(torch.zeros(2, 1, HEADS, length, HEAD), 2)  # keys and values

    def __call__(self, x: Tensor, position: int) -> Tensor:
        projected = (self.project @ functional.rms_norm(x, [WIDTH])).view(3, 1, -1, 1, HEAD)
        self.cache[..., position : position + 1, :] = projected[1:]
        keys, values = self.cache[..., : position + 1, :]
        attended = functional.scaled_dot_product_attention(projected[0], keys, values)
        x = x + summed(self.mix @ attended.flatten())
        return x + summed(self.down @ functional.silu(self.up @ functional.rms_norm(x, [WIDTH])))


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="ringway")
    parser.add_argument("--steps", type=int, default=200, help="tokens to decode")
    options = parser.parse_args()

    dist.init_process_group(options.backend)
    if HEADS % dist.get_world_size():
        parser.error(f"the number of ranks must divide the {HEADS} heads")
    torch.manual_seed(0)
    embedding, readout = torch.randn(WORDS, WIDTH), weights(WORDS, WIDTH)
    layers = [Layer(options.steps) for _ in range(LAYERS)]

    tokens, seconds = [0], []
    for position in range(options.steps):
        start = time.perf_counter()
        x = embedding[tokens[-1]]
        for layer in layers:
            x = layer(x, position)
        tokens.append(int((readout @ x).argmax()))
        seconds.append(time.perf_counter() - start)

    if dist.get_rank() == 0:
        print("first tokens:", *tokens[:10])
        print(f"{1000 * statistics.median(seconds):.3f} ms per step")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
