"""This machine's GPUs."""

import torch

from m3q.configs.gpus import Gpus
from m3q.errors import InputError

_FIRST_WITH_FP8 = (8, 9)


def visible_gpus(count: int | None = None) -> Gpus:
    """`count` may be more than are here, for a command that is to run elsewhere."""
    visible = torch.cuda.device_count()
    if not visible or (count or 0) > visible:
        return Gpus(count or 1)
    cards = [torch.cuda.get_device_properties(number) for number in range(count or visible)]
    smallest = min(cards, key=lambda card: card.total_memory)
    has_fp8 = all((card.major, card.minor) >= _FIRST_WITH_FP8 for card in cards)
    return Gpus(len(cards), smallest.total_memory, has_fp8, smallest.name)


def named_gpus(text: str) -> Gpus:
    gpus = visible_gpus() if text.strip().lower() == "auto" else Gpus.parse(text)
    if gpus.each_bytes is None:
        raise InputError("--gpus is auto, and torch sees no GPU here. Name those that will serve, such as 2x96GB.")
    return gpus


def serving_gpus(text: str | None) -> Gpus:
    """All that are here, so many of them, or those that are named."""
    if text is None or text.strip().isdecimal():
        return visible_gpus(int(text) if text else None)
    return named_gpus(text)
