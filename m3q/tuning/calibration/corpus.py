"""The built-in corpus, for a machine that cannot reach the default datasets."""

import random
import sysconfig
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from m3q.tuning.calibration.rows import Row, Text
from m3q.tuning.calibration.sampling import Sample

NAME = "built-in corpus"


def corpus_samples(seed: int, counts: Counter[str]) -> list[Sample]:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[i-s]*.py"))
    random.Random(seed).shuffle(files)
    rows = (Text(path.read_text(encoding="utf-8")[:4000]) for path in files)
    return [Sample(NAME, _counted(rows, counts))]


def _counted(rows: Iterable[Row], counts: Counter[str]) -> Iterator[tuple[int, Row]]:
    for place, row in enumerate(rows):
        counts["rows"] += 1
        yield place, row
