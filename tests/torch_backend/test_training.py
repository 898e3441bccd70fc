"""PyTorch's ways of training in parallel reach the weights that one process does."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from tests.support.torch_ranks import on_ranks, same

pytestmark = pytest.mark.torch


def network(seed=0, sparse=False):
    torch.manual_seed(seed)
    layers = nn.Embedding(20, 8, sparse=sparse), nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 5)
    return nn.Sequential(*layers).double()


def train(model, part=0, parts=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for batch in torch.randint(20, (4, 12), generator=torch.Generator().manual_seed(1)):
        optimizer.zero_grad()
        model(batch.chunk(parts)[part]).square().mean().backward()
        optimizer.step()
    return model


def weights(model):
    return [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]


def check_trained(model):
    torch.testing.assert_close(weights(model), weights(train(network())), rtol=0, atol=1e-12)


def ddp(rank, sparse):
    # Each rank starts from other weights, which rank 0's replace.
    model = DistributedDataParallel(network(rank, sparse), bucket_cap_mb=0.001)
    check_trained(train(model, rank, 3))


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_ddp(sparse):
    on_ranks(3, ddp, sparse)


def sharded(model, mesh):
    for module in (model[1], model[3], model):
        fully_shard(module, mesh=mesh)
    return model


def fsdp_with_checkpoints(rank, folder):
    mesh = init_device_mesh("cpu", (3,))
    model = train(sharded(network(), mesh), rank, 3)
    check_trained(model)
    checkpoint.save(model.state_dict(), checkpoint_id=folder / "now")
    checkpoint.async_save(model.state_dict(), checkpoint_id=folder / "later").result()
    for name, fresh in (("now", sharded(network(5), mesh)), ("later", network(5))):
        checkpoint.load(state := fresh.state_dict(), checkpoint_id=folder / name)
        fresh.load_state_dict(state)
        check_trained(fresh)


def test_fsdp2_and_checkpoints(tmp_path):
    on_ranks(3, fsdp_with_checkpoints, tmp_path)


def two_dimensions(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    whole = torch.arange(35.0).view(5, 7)
    spread = distribute_tensor(whole.clone(), mesh, [Shard(0), Shard(1)])
    same(spread.redistribute(mesh, [Shard(1), Replicate()]).full_tensor(), whole)
    same((spread @ spread.T).full_tensor(), whole @ whole.T)

    plan = {"1": ColwiseParallel(), "3": RowwiseParallel()}
    model = sharded(parallelize_module(network(), mesh["tensor"], plan), mesh["data"])
    check_trained(train(model, mesh["data"].get_local_rank(), 2))
    dist.barrier()


def test_device_mesh_with_tensor_and_data_parallelism():
    on_ranks(4, two_dimensions)
