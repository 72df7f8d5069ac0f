"""m3q's own score for tasks whose answer is a number. It forgives the dress that chat models put on one."""

import re
from decimal import Decimal

NUMERIC = "numeric,m3q"  # in lm-eval's form, so that it reads as a score with a filter of its own
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])-?\.\d+")
_MARKERS = ("####", "\\boxed")


def gold_number(target: str) -> Decimal | None:
    found = _NUMBER.fullmatch(target.rpartition("####")[2].strip())
    return _value(found[0]) if found else None


def stated_number(answer: str) -> Decimal | None:
    """The first after the last mark of a final answer, or else the last of all."""
    answer = answer.replace("{,}", ",").replace("\\$", "$").replace("−", "-")
    for marker in _MARKERS:
        marked = answer.rpartition(marker)[2].lstrip().partition("\n")[0]
        if marker in answer and (found := _NUMBER.search(marked)):
            return _value(found[0])
    numbers = _NUMBER.findall(answer)
    return _value(numbers[-1]) if numbers else None


def _value(text: str) -> Decimal:
    return Decimal(text.replace(",", "").replace("$", ""))
