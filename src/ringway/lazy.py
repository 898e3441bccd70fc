"""Packages that load a public name on its first use, so that importing one costs nothing."""

import sys
from collections.abc import Callable, Collection, Mapping
from importlib import import_module


def exports(
    package: str, homes: Mapping[str, str], subpackages: Collection[str] = ()
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """The package's `__getattr__` and `__dir__`. `homes` has the module in it of each name.

    Keep them from type checkers, which would take any misspelt name for one of these.
    """
    names = vars(sys.modules[package])

    def find(name: str) -> object:
        if name in subpackages:
            return import_module(f"{package}.{name}")
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        names[name] = getattr(import_module(f"{package}.{homes[name]}"), name)
        return names[name]

    return find, lambda: sorted({*names, *homes, *subpackages})
