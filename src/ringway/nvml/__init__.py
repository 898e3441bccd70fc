"""What NVIDIA's driver knows, read by processes that can hang or crash in our place.

`survey` describes the cards once, and a `Reader` measures them again and again.
"""

from ringway.nvml.gpus import Gpu, NvLink
from ringway.nvml.reader import Reader, Survey, survey

__all__ = ["Gpu", "NvLink", "Reader", "Survey", "survey"]
