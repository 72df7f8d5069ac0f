"""Where this process stands among those that torchrun started."""

import os
from typing import NamedTuple


class Place(NamedTuple):
    rank: int
    local_rank: int
    neighbours: int  # the ranks on this machine
    attempt: int


def torchrun_place() -> Place | None:
    """None for a process on its own. Schedulers set WORLD_SIZE too, so that alone is not believed."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return None
    names = "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT"
    return Place(*(int(os.environ[name]) for name in names))


def is_follower() -> bool:
    return bool((place := torchrun_place()) and place.rank)
