"""The GPUs that a model is to be served on."""

import re
from dataclasses import dataclass

from m3q.errors import InputError

GIB = 2**30
_REPORTED_SHARE = 0.985  # of a card's label, which is in GiB whatever it says
_COUNTED = re.compile(r"(?:(\d{1,4})\s*[x×*]\s*)?(.+?)(?:(?<!rt)[x×*]\s*(\d{1,4}))?")
# What nvidia-smi and price lists add to a name.
_FILLER = re.compile(
    r"[\s_-]+|nvidia|geforce|blackwell|sxm\d?|pcie|hbm\de?|max-q|server|workstation|edition|generation"
)


@dataclass(frozen=True)
class Card:
    name: str
    label: int  # GB
    gib: float  # as CUDA reports it
    has_fp8: bool = True


# Where two have the same label, a bare size means the first. Only the H100 and H200 were measured.
CARDS = (
    Card("RTX-4090", 24, 23.5),
    Card("RTX-5090", 32, 31.3),
    Card("A100-40GB", 40, 39.3, has_fp8=False),
    Card("L40S", 48, 44.3),
    Card("RTX-6000-Ada", 48, 47.3),
    Card("RTX-A6000", 48, 47.3, has_fp8=False),
    Card("H100", 80, 79.1),
    Card("A100", 80, 79.1, has_fp8=False),
    Card("H100-NVL", 94, 93.0),
    Card("RTX-PRO-6000", 96, 94.9),
    Card("H200", 141, 139.8),
    Card("B200", 180, 178.3),
    Card("B300", 288, 267.6),
)


@dataclass(frozen=True)
class Gpus:
    count: int
    each_bytes: int | None = None  # None if it is not known
    has_fp8: bool = False
    name: str = "GPU"

    def __str__(self) -> str:
        return f"{self.count} × {self.name}"

    @classmethod
    def parse(cls, text: str) -> "Gpus":
        found = _COUNTED.fullmatch(text.strip().lower())
        count = int(found[1] or found[3] or 1) if found and not (found[1] and found[3]) else 0
        kind = _bare(found[2]) if found else ""
        if count and (size := re.fullmatch(r"(\d{1,4}(?:\.\d+)?)(gb?|gib)", kind)) and float(size[1]):
            alike = next((card for card in CARDS if card.label == float(size[1]) and size[2] != "gib"), None)
            gib = alike.gib if alike else float(size[1]) * (1 if size[2] == "gib" else _REPORTED_SHARE)
            name = f"{size[1]} {'GiB' if size[2] == 'gib' else 'GB'}"
            return cls(count, int(gib * GIB), not alike or alike.has_fp8, name)
        for card in CARDS if count else ():
            if kind in (_bare(card.name), f"{_bare(card.name)}{card.label}gb"):
                return cls(count, int(card.gib * GIB), card.has_fp8, card.name)
        raise InputError(
            f"--gpus is {text!r}. Give a count and a size, such as 2x96GB; or auto; or a count and one of "
            f"{', '.join(card.name for card in CARDS)}."
        )


def _bare(name: str) -> str:
    return _FILLER.sub("", name.lower())
