"""Reads NVIDIA's driver through worker processes, so that a hang or a crash cannot reach us.

`survey` describes the GPUs once, and a `Reader` measures them repeatedly.
"""

from ringway.nvml.gpus import Gpu, NvLink
from ringway.nvml.reader import Reader, Survey, survey

__all__ = ["Gpu", "NvLink", "Reader", "Survey", "survey"]
