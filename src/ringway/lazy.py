"""Lets a package load each public name on first use, so that importing the package is fast."""

import sys
from collections.abc import Callable, Collection, Mapping
from importlib import import_module


def exports(
    package: str, modules: Mapping[str, str], subpackages: Collection[str] = ()
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """Return a package's `__getattr__` and `__dir__`. `modules` maps each name to its module.

    Hide the result from type checkers, which would otherwise accept any misspelt name.
    """
    names = vars(sys.modules[package])

    def find(name: str) -> object:
        if name in subpackages:
            return import_module(f"{package}.{name}")
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        names[name] = getattr(import_module(f"{package}.{modules[name]}"), name)
        return names[name]

    return find, lambda: sorted({*names, *modules, *subpackages})
