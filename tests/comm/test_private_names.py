"""The private names of Python and PyTorch that ringway relies on still exist."""

import pkgutil

import pytest

from ringway.comm import multiprocessing_exit


@pytest.mark.parametrize("name", multiprocessing_exit.PRIVATE_NAMES)
def test_multiprocessing_has_the_name(name):
    assert pkgutil.resolve_name(name).__qualname__ in name  # Frames are matched by this name.


@pytest.mark.parametrize(
    "name",
    ["torch._C._construct_storage_from_data_pointer", "torch.UntypedStorage._swap_data_ptr_"],
)
def test_pytorch_has_the_name_for_pinning(name):
    pytest.importorskip("torch")
    assert pkgutil.resolve_name(name) is not None
