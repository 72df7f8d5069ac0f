"""This machine's GPUs."""

from dataclasses import replace

import torch

from m3q.configs.gpus import Gpus
from m3q.errors import InputError

_LONGEST_COUNT = 3  # digits: 4090 is a card


def visible_gpus(count: int | None = None) -> Gpus | None:
    """The first `count` GPUs here, or all of them. None if there are not so many."""
    visible = torch.cuda.device_count()
    if not visible or (count or 0) > visible:
        return None
    cards = [torch.cuda.get_device_properties(number) for number in range(count or visible)]
    smallest = min(cards, key=lambda card: card.total_memory)
    capabilities = [(10 * card.major + card.minor) / 10 for card in cards]
    # The oldest card decides what can run, unless a newer one needs its own attention back end.
    is_mixed = min(capabilities) < 12 <= max(capabilities)
    return Gpus(len(cards), smallest.total_memory, None if is_mixed else min(capabilities), smallest.name)


def is_auto(text: str) -> bool:
    return text.strip().lower() == "auto"


def named_gpus(text: str) -> Gpus:
    if gpus := visible_gpus() if is_auto(text) else Gpus.parse(text):
        return gpus
    raise InputError("--gpus is auto, and torch sees no GPU here. Name those that will serve, such as 2x96GB.")


def serving_gpus(text: str | None, budgeted: str | None) -> Gpus | None:
    """The GPUs that `serve --gpus` means. A count that is not here is of the budget's cards, if there is a budget."""
    if text is None:
        return visible_gpus()
    if not (text := text.strip()).isdecimal() or len(text) > _LONGEST_COUNT:
        return named_gpus(text)
    return visible_gpus(int(text)) or replace(Gpus.parse(budgeted) if budgeted else Gpus(1), count=int(text))
