"""m3q's own score for tasks that compare a reply with a number. It accepts the ways in which chat models write one."""

import re
from decimal import Decimal
from typing import Any

NUMERIC = "numeric,m3q"  # in lm-eval's form, so that it reads as a score with a filter of its own
_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:/[1-9]\d*)?|(?<![\w.])-?\$?\.\d+"
)
_LATEX = {"{,}": ",", ",\\!": ",", "\\,": "", "\\$": "$", "−": "-"}
_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_STARTS_A_NUMBER = r"[\s*$:]*(?=-?\$?\.?\d)"
# The strongest first. Markdown's headings begin with #### too, as in "#### Step 2" and "#### 2. Add them".
_FINAL_ANSWERS = (
    re.compile(rf"\\boxed\s*\{{((?:[^{{}}]|\{{[^{{}}]*\}})*)|####{_STARTS_A_NUMBER}(?!\d+[.):] +\S.*\n\s*\S)(.*)"),
    re.compile(rf"\banswer(?: is|\**:){_STARTS_A_NUMBER}(?!\d+[.)] +\S.*\n\s*\S)(.*)", re.IGNORECASE),
)
_BOLD, _ASIDE = re.compile(r"\*\*(.+?)\*\*"), re.compile(r"(?<=\s)\([^()]*\)")
_LABEL_FILTERS = ("map", "multi_choice_regex")


def has_numeric_answers(task: Any) -> bool:
    """Whether an lm-eval task matches its replies against numbers, in every row, whatever --limit takes.

    A target that is a number does not show it: ifeval's is a placeholder, and others' are the indices of options.
    """
    steps = [step.get("function") for each in task.get_config("filter_list") or () for step in each["filter"]]
    if (
        task.OUTPUT_TYPE != "generate_until"
        or "exact_match" not in task.aggregation()
        or task.get_config("doc_to_choice") is not None
        or any(step in _LABEL_FILTERS for step in steps)
        or any(gold_number(str(task.doc_to_target(row))) is None for row in task.eval_docs)
    ):
        return False
    return not task.get_config("process_results") or _credits_its_target(task, task.eval_docs[0])


def _credits_its_target(task: Any, row: dict[str, Any]) -> bool:
    gold = gold_number(str(task.doc_to_target(row)))
    try:
        return any(task.process_results(row, [reply])["exact_match"] for reply in (f"{gold}", f"$\\boxed{{{gold}}}$"))
    except Exception:  # a task is a program, and may raise anything
        return False


def gold_number(target: str) -> Decimal | None:
    """None unless the target is a number. Digits with a leading zero are a code."""
    found = _NUMBER.fullmatch(target.rpartition("####")[2].strip())
    return _value(found[0]) if found and not re.match(r"0\d", found[0]) else None


def stated_number(answer: str) -> Decimal | None:
    """The last number that is marked as the answer; or else the last of all, where one in bold on its line wins."""
    for written, plain in _LATEX.items():
        answer = answer.replace(written, plain)
    answer = _FRACTION.sub(r"\1/\2", answer)
    for pattern in _FINAL_ANSWERS:
        for marked in reversed(list(pattern.finditer(answer))):
            statement = _ASIDE.sub("", marked[marked.lastindex or 0]).partition(". ")[0]
            if found := _NUMBER.search(statement.rpartition("=")[2]):
                return _value(found[0])
    line = next((line for line in reversed(answer.splitlines()) if _NUMBER.search(line)), "")
    bold = [text for text in _BOLD.findall(line) if not text.endswith(":") and f"{text}**:" not in line]
    for text in (" ".join(bold), _ASIDE.sub("", line), line):
        if numbers := _NUMBER.findall(text):
            return _value(numbers[-1])
    return None


def _value(text: str) -> Decimal:
    numerator, _, denominator = text.replace(",", "").replace("$", "").partition("/")
    return Decimal(numerator) / Decimal(denominator) if denominator else Decimal(numerator)
