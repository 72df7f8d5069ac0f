"""The GPUs that a model is to be served on."""

import math
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from m3q.errors import InputError

GIB = 2**30
# vLLM measures what is free after its warm-up, and gives the cache all of it but 1 GiB. CUDA and NCCL are assumed to
# take as much again before that.
RESERVED_BYTES = 2 * GIB
_LEAST_UTILIZATION = 0.95  # the flag is only a cap. On a small card vLLM's own margin binds first.
_SPARK_UTILIZATION = 0.9  # its operating system lives in the same memory
_REPORTED_SHARE = 0.985  # of a card's label, which is in GiB whatever it says
_FIRST_WITH_FP8, _SPARK = 8.9, 12.1
_LONGEST_TEXT = 200
_SPELLINGS = (r"(?P<count>\d{1,4})[x×*](?P<kind>.+)", r"(?P<kind>.+)[x×*](?P<count>\d{1,4})", r"(?P<kind>.+)")
_SIZE = re.compile(r"(?P<number>\d{1,4}(?:\.\d+)?)(?P<unit>gb?|gib)(?:sm(?P<sm>\d{2,3}))?")
_BANDWIDTH = re.compile(r"(?P<cards>.+)@(?P<number>\d{1,5}(?:\.\d+)?)(?P<unit>[gt])b(?:/s|ps)")
# What nvidia-smi and price lists add to a name.
_FILLER = re.compile(
    r"[\s_-]+|nvidia|geforce|rtx|dgx|blackwell|sxm\d?|pcie|hbm\de?|max-q|server|workstation|edition|generation"
)


class Card(NamedTuple):
    name: str
    label: int  # GB
    gib: float  # as CUDA reports it
    compute_capability: float
    bandwidth: int  # GB/s, as NVIDIA publishes it for the fastest edition


# Where two have the same label, a bare size means the first. Only the H100 and H200 were measured.
CARDS = (
    Card("RTX-4090", 24, 23.5, 8.9, 1008),
    Card("RTX-3090", 24, 23.5, 8.6, 936),
    Card("RTX-5090", 32, 31.3, 12.0, 1792),
    Card("A100-40GB", 40, 39.3, 8.0, 1555),
    Card("L40S", 48, 44.3, 8.9, 864),
    Card("RTX-6000-Ada", 48, 47.3, 8.9, 960),
    Card("RTX-A6000", 48, 47.3, 8.6, 768),
    Card("H100", 80, 79.1, 9.0, 3350),
    Card("A100", 80, 79.1, 8.0, 2039),
    Card("H100-NVL", 94, 93.0, 9.0, 3900),
    Card("RTX-PRO-6000", 96, 94.9, 12.0, 1792),
    Card("DGX-Spark", 128, 119.6, _SPARK, 273),
    Card("GB10", 128, 119.6, _SPARK, 273),
    Card("H200", 141, 139.8, 9.0, 4800),
    Card("B200", 180, 178.3, 10.0, 8000),
    Card("B300", 288, 267.6, 10.3, 8000),
)


@dataclass(frozen=True)
class Gpus:
    """Some number of like GPUs. None stands for what is not known."""

    count: int
    each_bytes: int | None = None
    compute_capability: float | None = None
    name: str = "GPU"
    bandwidth: int | None = None  # of each one's memory, in bytes a second

    def __str__(self) -> str:
        return f"{self.count} × {self.name}"

    @property
    def has_fp8(self) -> bool:
        return (self.compute_capability or _FIRST_WITH_FP8) >= _FIRST_WITH_FP8

    @property
    def machines(self) -> int:
        """A DGX Spark has one GPU. Any others are taken to share a machine."""
        return self.count if self.compute_capability == _SPARK else 1

    @property
    def default_utilization(self) -> float:
        """The share that vLLM 0.35 and later take unasked. Earlier releases take less unless they are told."""
        if self.compute_capability == _SPARK:
            return _SPARK_UTILIZATION
        return max(math.floor(1000 * (1 - RESERVED_BYTES / (self.each_bytes or 1))) / 1000, _LEAST_UTILIZATION)

    def usable_bytes(self, utilization: float | None = None) -> float | None:
        """The memory of each GPU that is left for the model and its work. A given share is taken at its word."""
        if self.each_bytes is None:
            return None
        if utilization:
            return utilization * self.each_bytes
        return min(self.default_utilization * self.each_bytes, self.each_bytes - RESERVED_BYTES)

    @property
    def spelled_out(self) -> str:
        """Text that `parse` reads as these GPUs on any machine."""
        capability = f"-sm{round(10 * self.compute_capability)}" if self.compute_capability else ""
        bandwidth = f"@{self.bandwidth / 1e9:g}GB/s" if self.bandwidth else ""
        return f"{self.count}x{(self.each_bytes or 0) / GIB + 0.005:.2f}GiB{capability}{bandwidth}"

    @classmethod
    def parse(cls, text: str) -> "Gpus":
        cards, bandwidth = _bare(text) if len(text) <= _LONGEST_TEXT else "", 0
        if given := _BANDWIDTH.fullmatch(cards):
            cards, bandwidth = given["cards"], round(float(given["number"]) * (1e9 if given["unit"] == "g" else 1e12))
        for spelling in _SPELLINGS if bandwidth or not given else ():
            found = re.fullmatch(spelling, cards)
            count = int(found.groupdict().get("count", 1)) if found else 0
            if found and count and (gpus := cls._of_kind(count, found["kind"])):
                return replace(gpus, bandwidth=bandwidth or gpus.bandwidth)
        raise InputError(
            f"--gpus is {text!r:.80}. Give a count and a size, such as 2x96GB; or auto; or a count and one of "
            f"{', '.join(card.name for card in CARDS)}. A bandwidth may follow, as in 2x96GB@1597GB/s."
        )

    @classmethod
    def _of_kind(cls, count: int, kind: str) -> "Gpus | None":
        if (size := _SIZE.fullmatch(kind)) and (number := float(size["number"])):
            is_exact = size["unit"] == "gib"
            alike = next((card for card in CARDS if card.label == number and not is_exact), None)
            gib = alike.gib if alike else number * (1 if is_exact else _REPORTED_SHARE)
            capability = int(size["sm"]) / 10 if size["sm"] else alike.compute_capability if alike else None
            name = f"{size['number']} {'GiB' if is_exact else 'GB'}" + (f" sm{size['sm']}" if size["sm"] else "")
            bandwidth = published_bandwidth(alike.name) if alike and capability == alike.compute_capability else None
            return cls(count, int(gib * GIB), capability, name, bandwidth)
        if card := _card_named(kind):
            return cls(count, int(card.gib * GIB), card.compute_capability, card.name, published_bandwidth(card.name))
        return None


def published_bandwidth(name: str) -> int | None:
    """A card's memory bandwidth in bytes a second, if its name is known."""
    return card.bandwidth * 10**9 if (card := _card_named(name)) else None


def _card_named(name: str) -> Card | None:
    return next((card for card in CARDS if _bare(name) in map(_bare, (card.name, f"{card.name}{card.label}GB"))), None)


def _bare(name: str) -> str:
    return _FILLER.sub("", name.lower())
