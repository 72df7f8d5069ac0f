"""Every rank but the leader: it waits for an order, and does its share."""

from collections.abc import Callable
from typing import NoReturn

import torch

from m3q.configs.progress import QUIET
from m3q.quantize.passes import Order, run_passes
from m3q.ranks.joining import assembled, follow_leader
from m3q.ranks.team import Team
from m3q.tuning.team_store import TeamStore


def follow_torchrun(device_name: str) -> None:
    with assembled((), __name__) as team:
        _follow(team, device_name)


@torch.no_grad()
def _follow(team: Team, device_name: str) -> None:
    ask: Callable[[], Order | None] = _leaders_own
    while order := team.told(ask):
        order = order.on_this_rank(device_name)
        with order.streamed(team) as stream:
            run_passes(order, stream, TeamStore(None, stream.team), _leaders_own, QUIET)


def _leaders_own(*_: object) -> NoReturn:
    raise AssertionError("only the leader decides this")


if __name__ == "__main__":
    follow_leader(_follow)
