"""The package's version, in its own module because reading the metadata is slow."""

from importlib import metadata

__version__ = metadata.version("ringway")
