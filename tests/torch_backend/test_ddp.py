"""The private parts of PyTorch that `ringway.torch.ddp` relies on still exist."""

import pkgutil

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from ringway.torch import ddp
from tests.support.torch_ranks import on_ranks

pytestmark = pytest.mark.torch


@pytest.mark.parametrize("name", ddp.PRIVATE_NAMES)
def test_pytorch_has_the_name(name):
    assert pkgutil.resolve_name(name) is not None


def check_attributes(rank):
    wrapper = DistributedDataParallel(torch.nn.Linear(1, 1))
    assert set(ddp.PRIVATE_WRAPPER_ATTRIBUTES) <= vars(wrapper).keys()


def test_a_wrapper_has_the_attributes():
    on_ranks(1, check_attributes)
