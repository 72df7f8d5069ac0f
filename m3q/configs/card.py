"""What `convert` and `eval` both know of a model card."""

import re

CARD_FILE, SOURCE_CARD_FILE = "README.md", "README.source.md"
SCORES_HEADING, SCORES_INTRODUCTION = "## Scores", "Measured by `m3q eval`."
NO_SCORES = "None have been measured. `m3q eval --update-card` adds them here."
SCORE_COLUMNS = (
    "Task",
    "Metric",
    "Samples",
    "Reference",
    "Candidate",
    "Difference",
    "95% interval",
    "Lost / gained",
    "Prompts",
    "Against",
)
SCORES_HEADER = (f"| {' | '.join(SCORE_COLUMNS)} |", "|" + " --- |" * len(SCORE_COLUMNS))
SCORE_ROW = rf"\| `[^`|\n]*` \| `[^`|\n]*` \|(?: [^|\n]* \|){{{len(SCORE_COLUMNS) - 2}}}(?![^\r\n])"
_BREAK = r"\r?\n"
# Exactly what m3q wrote. A card may have the user's own section under this heading, or the user's rows after these.
SCORES_SECTION = re.compile(
    rf"^{SCORES_HEADING}{_BREAK * 2}(?:{re.escape(NO_SCORES)}|"
    rf"{_BREAK.join(map(re.escape, (SCORES_INTRODUCTION, '', *SCORES_HEADER)))}(?:{_BREAK}{SCORE_ROW})*)",
    re.MULTILINE,
)


def without_scores(card: bytes) -> bytes:
    """The card as it was before `eval` added scores."""
    text = SCORES_SECTION.sub(f"{SCORES_HEADING}\n\n{NO_SCORES}", card.decode(errors="surrogateescape"), count=1)
    return text.encode(errors="surrogateescape")


def code_span(text: object) -> str:
    """Quote an untrusted name as Markdown code, so that it stays text even in a table's cell."""
    return "`" + "".join(char if char.isprintable() and char not in "`|" else "'" for char in str(text)) + "`"
