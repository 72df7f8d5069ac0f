"""Regular expressions from a checkpoint's config, which is untrusted."""

import math
from functools import lru_cache
from typing import Any

import regex

from m3q.errors import InputError

_PATTERN_SECONDS = 1.0
_MAX_UNROLLED = 1_000_000


@lru_cache(maxsize=4096)
def _compiled(pattern: str) -> Any:
    # The library writes counted repeats out in memory, and its time limit does not cover that.
    counts = (max(int(count[:9]), 1) for count in regex.findall(r"\{0*(\d+)", "".join(pattern.split())))
    if len(pattern) > _MAX_UNROLLED or len(pattern) * math.prod(counts) > _MAX_UNROLLED:
        raise regex.error("too long, or too many repeats")
    return regex.compile(pattern)


def pattern_finds(pattern: str, name: str, *, anchored: bool) -> bool:
    try:
        compiled = _compiled(pattern)
        return bool((compiled.match if anchored else compiled.search)(name, timeout=_PATTERN_SECONDS))
    except (regex.error, TimeoutError, RecursionError) as error:
        raise InputError(f"config.json has the pattern {pattern!r:.200}, which does not run ({error}).") from error
