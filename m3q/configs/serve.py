"""What the user asks of `serve`."""

from enum import StrEnum


class Cache(StrEnum):
    AUTO = "auto"
    BF16 = "bf16"
    FP8 = "fp8"
