"""The sizes of blocks and tasks that the back ends share. Chosen on an H100."""

from m3q.kernels.tiles import STEP_COLUMNS

MOST_UNSORTED_TOKENS = 2  # so few seldom share an expert, and sorting them costs more than it saves
MOST_SLOTS_FOR_SHORT = 24  # for each expert, on average
SHORT_TILES = 4  # of eight slots


def short_tasks(defines: dict[str, int]) -> dict[str, int]:
    """Change the defines for tasks of few tiles. Their sums take fewer registers, so more warps fit on a processor."""
    blocks = 3 if defines["HOPPER"] else 2
    return defines | {"MANY_TILES": SHORT_TILES, "MANY_WARPS": 8, "MANY_BLOCKS": blocks, "HAS_FEW": 0}


def staged_bytes(defines: dict[str, int]) -> int:
    """The dynamic shared memory of a `multiply_many` that is compiled with these defines."""
    return defines["STAGES"] * 8 * defines["MANY_TILES"] * STEP_COLUMNS * 2
