"""What `convert` and `eval` both know of a model card."""

import re

CARD_FILE, SOURCE_CARD_FILE = "README.md", "README.source.md"
SCORES_HEADING, SCORES_INTRODUCTION = "## Scores", "Measured by `m3q eval`."
NO_SCORES = "None have been measured. `m3q eval --update-card` adds them here."
# m3q's own section ends with its table, since what follows is the user's.
SCORES_SECTION = re.compile(
    rf"^{SCORES_HEADING}\n\n(?:{SCORES_INTRODUCTION}\n(?:\n\|.*)*|None have been measured.*)", re.MULTILINE
)


def without_scores(card: bytes) -> bytes:
    """The card as it was before `eval` added scores."""
    text = SCORES_SECTION.sub(f"{SCORES_HEADING}\n\n{NO_SCORES}", card.decode(errors="surrogateescape"), count=1)
    return text.encode(errors="surrogateescape")


def code_span(text: object) -> str:
    """Names come from untrusted files, and stay text, even in a table's cell."""
    return "`" + "".join(char if char.isprintable() and char not in "`|" else "'" for char in str(text)) + "`"
