"""Names for checkpoints and texts in what users share, which holds no local path."""

from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath


def distinct_names(places: Sequence[str]) -> list[str]:
    """Shorten absolute paths to their last parts. Where names clash, a parent's is added, and then a number."""

    def ends(count: int) -> list[str]:
        paths = [PurePath(place) for place in places]
        return ["/".join(path.parts[1:][-count:]) if path.is_absolute() else str(path) for path in paths]

    short, long = ends(1), ends(2)
    names = [
        a if short.count(a) == 1 or long.count(b) == short.count(a) else b for a, b in zip(short, long, strict=True)
    ]
    seen, found = Counter[str](), []
    for name in names:
        seen[name] += 1
        found.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return found
