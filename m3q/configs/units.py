"""Sizes and durations as people read and type them."""

import re

from m3q.errors import InputError

_NUMBER = r"(\d{1,15}(?:\.\d+)?)"
_THOUSANDS = re.compile(r"(?<=\d)[,_](?=\d{3}(?!\d))")


def parse_count(text: str, flag: str) -> int:
    """Of tokens, where 32k is 32,768."""
    found = re.fullmatch(rf"{_NUMBER}\s*([km]?)", _THOUSANDS.sub("", text.strip().lower()))
    if not found or not (count := int(float(found[1]) * {"": 1, "k": 2**10, "m": 2**20}[found[2]])):
        raise InputError(f"{flag} is {text!r}. Give a number of tokens, such as 40960 or 40k.")
    return count


def size_text(count: float) -> str:
    """Decimal units, as disks and model hubs use."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} bytes"


def duration_text(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60:02d} min"
    return f"{minutes} min {rest:02d} s" if minutes else f"{rest} s"
