"""Regular expressions from a checkpoint's config, which is untrusted."""

from functools import lru_cache
from typing import Any

import regex

from m3q.errors import InputError

_PATTERN_SECONDS = 1.0


@lru_cache(maxsize=4096)
def _compiled(pattern: str) -> Any:
    return regex.compile(pattern)


def pattern_finds(pattern: str, name: str, *, anchored: bool) -> bool:
    try:
        compiled = _compiled(pattern)
        return bool((compiled.match if anchored else compiled.search)(name, timeout=_PATTERN_SECONDS))
    except (regex.error, TimeoutError, RecursionError) as error:
        raise InputError(f"config.json has the pattern {pattern:.200}, which does not run ({error}).") from error
