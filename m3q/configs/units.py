"""Sizes, counts, durations and paths, as people read and type them."""

import os
import re
from pathlib import Path

from m3q.errors import InputError

_NUMBER = r"(\d{1,15}(?:\.\d+)?|\.\d+)"
_GROUPED = re.compile(r"^[1-9]\d{0,2}([,_\s]\d{3})+(?!\d)")


def _ungrouped(text: str) -> str:
    return _GROUPED.sub(lambda number: re.sub(r"\D", "", number[0]), text.strip().lower())


def parse_count(text: str, flag: str) -> int:
    """Of tokens, where 32k is 32,768."""
    found = re.fullmatch(rf"{_NUMBER}\s*([km]?)", _ungrouped(text))
    count = int(float(found[1]) * {"": 1, "k": 2**10, "m": 2**20}[found[2]]) if found else 0
    # In much of the world, 40.960 is 40,960.
    if not found or not count or (not found[2] and re.search(r"\.(?!0$)", found[1])):
        raise InputError(f"{flag} is {text!r}. Give a whole number of tokens, such as 40960 or 40k.")
    return count


def parse_size(text: str, flag: str) -> int:
    """GB is 10^9 bytes, and GiB 2^30."""
    found = re.fullmatch(rf"{_NUMBER}\s*(?:([kmgt])(i?)b?|b|bytes)", _ungrouped(text))
    unit = (found and found[2]) or " "
    count = int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(unit)) if found else 0
    # The comma of 1,250 TB may be a decimal one.
    if not count or ("," in text and unit in "gt"):
        raise InputError(f"{flag} is {text!r}. Give a size with its unit and no comma, such as 170GB or 1.5 TiB.")
    return count


def parse_bits(text: str, flag: str) -> float | list[float]:
    """Read one mean width, or several with commas between them."""
    try:
        found = [float(word) for word in text.split(",")]
    except ValueError:
        raise InputError(f"{flag} is {text!r:.80}. Give a number such as 3.2, or several such as 2.5,3.2,4.") from None
    # In much of the world 3,2 is 3.2, and 2,5,3,2 two numbers. A list that is surely one has a point, or rises twice.
    if re.search(r"\d,\d", text) and "." not in text and not (found[2:] and found == sorted(set(found))):
        each = ",".join(map(str, found))
        one = f"{text.replace(',', '.')} for one size" if not found[2:] else "decimals with a point"
        raise InputError(f"{flag} is {text!r:.80}, and a comma there may be a decimal one. Write {one}, or {each:.80}.")
    return found if found[1:] else found[0]


def size_text(count: float, *, up: bool = False) -> str:
    """Decimal units, as disks and model hubs use."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale + 0.05 * up:.1f} {unit}"
    return f"{count:.0f} bytes"


def duration_text(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60:02d} min"
    return f"{minutes} min {rest:02d} s" if minutes else f"{rest} s"


def user_path(text: str | Path) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib raises on an unknown ~user)


def cache_home() -> Path:
    """For results that can be made again, and that later runs may reuse."""
    return user_path(os.environ.get("M3Q_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "m3q"))
